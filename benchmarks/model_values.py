"""Compare real models' outputs and gradients on a simulated GPU with the CPU's.

    python benchmarks/model_values.py a100-40gb
    python benchmarks/model_values.py h100-80gb --autocast

The weights come from the Hugging Face Hub. An error is the norm of the difference over the norm of
the CPU's result, which is always computed in float32. The exit status is 1 if one is above the
tolerance, or if any value was skipped.

In float32, on both cards above, the largest errors are in the gradients; outputs are
within 7.7e-07.
"""

from __future__ import annotations

import argparse
import copy
import sys

from pytest_gpumem import simulator
from pytest_gpumem.simulator import values
from pytest_gpumem.simulator.values import events

TOLERANCE = {False: 1e-3, True: 1e-1}  # by whether autocast to fp16 is on


def cases():
    """Each model with its inputs. Dropout is off, since each device draws its own numbers."""
    import torch
    import torchvision
    import transformers
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    tokens = torch.randint(1000, 20000, (2, 24))
    text = {
        "input_ids": tokens,
        "attention_mask": (torch.arange(24) < torch.tensor([[24], [17]])).long(),
    }
    images = torch.randn(2, 3, 224, 224)
    for name, auto_class, inputs in (
        ("distilbert/distilgpt2", transformers.AutoModelForCausalLM, text),
        ("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM, text),
        (
            "google/vit-base-patch16-224",
            transformers.AutoModelForImageClassification,
            {"pixel_values": images},
        ),
    ):
        yield name, auto_class.from_pretrained(name, dtype=torch.float32), inputs

    name, resnet = "timm/resnet18.a1_in1k", torchvision.models.resnet18()
    resnet.load_state_dict(load_file(hf_hub_download(name, "model.safetensors")))
    yield name, resnet.train(), {"x": images}


def logits_and_gradients(model, inputs, device, autocast):
    import torch

    model = copy.deepcopy(model).to(device)
    with torch.autocast("cuda", torch.float16, enabled=autocast):
        output = model(**{name: tensor.to(device) for name, tensor in inputs.items()})
    logits = getattr(output, "logits", output).float().flatten(0, -2)
    labels = torch.arange(len(logits), device=device)
    torch.nn.functional.cross_entropy(logits, labels, reduction="sum").backward()
    return [logits.detach().cpu()], [parameter.grad.cpu() for parameter in model.parameters()]


def relative_error(actual, expected):
    pairs = list(zip(actual, expected, strict=True))
    difference = sum(float((a - e).square().sum()) for a, e in pairs)
    return (difference / sum(float(e.square().sum()) for _, e in pairs)) ** 0.5


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("gpu", help="the card to simulate")
    parser.add_argument("--autocast", action="store_true", help="use fp16 on the GPU")
    options = parser.parse_args()
    simulator.activate(options.gpu)

    failed = False
    print(f"{f'simulated {options.gpu}':32}{'outputs':>9}{'gradients':>11}  notes")
    for name, model, inputs in cases():
        values.restart_budget()
        start = events.checkpoint()
        expected = logits_and_gradients(model, inputs, "cpu", autocast=False)
        actual = logits_and_gradients(model, inputs, "cuda", options.autocast)
        errors = list(map(relative_error, actual, expected))
        activity = events.since(start)
        print(f"{name:32}{errors[0]:9.1e}{errors[1]:11.1e}  {'; '.join(activity.notes)}")
        within = all(error <= TOLERANCE[options.autocast] for error in errors)
        failed |= activity.values_skipped or not within
    return failed


if __name__ == "__main__":
    sys.exit(main())
