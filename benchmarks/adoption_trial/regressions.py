"""The regressions to plant. They were fixed before any was run: add to them, and change none."""

from __future__ import annotations

from typing import NamedTuple


class Regression(NamedTuple):
    name: str
    file: str
    """Within the library's package."""
    function: str
    old: str
    """Found once in that function."""
    new: str
    """`{}` stands for `old`."""
    at_module_level: str = ""


_KEPT = "_KEPT = []"

# fmt: off
REGRESSIONS = {
    "diffusers": [
        Regression(
            "attention spelled out", "models/attention_processor.py", "AttnProcessor2_0.__call__",
            "hidden_states = F.scaled_dot_product_attention(",
            "attn_map = (query @ key.transpose(-1, -2)).softmax(-1); {}",
        ),
        Regression(
            "residual input copied", "models/resnet.py", "ResnetBlock2D.forward",
            "hidden_states = input_tensor\n", "hidden_states = input_tensor.clone()\n",
        ),
        Regression(
            "upsampling in double precision", "models/upsampling.py", "Upsample2D.forward",
            "F.interpolate(hidden_states, scale_factor=2.0, mode=\"nearest\")",
            "F.interpolate(hidden_states.double(), scale_factor=2.0).to(dtype)",
        ),
        Regression(
            "checkpointing has no effect", "models/modeling_utils.py",
            "ModelMixin.enable_gradient_checkpointing",
            "ckpt_kwargs = {", "return module(*args); {}",
        ),
        Regression(
            "average's weights copied each step", "training_utils.py", "EMAModel.step",
            "self.optimization_step += 1",
            "{}; self.previous = [each.clone() for each in self.shadow_params]",
        ),
        Regression(
            "group never offloaded", "hooks/group_offloading.py", "ModuleGroup._offload_to_memory",
            "group_module.to(self.offload_device, non_blocking=False)", "pass",
        ),
        Regression(
            "decoder's frame cache not cleared", "models/autoencoders/autoencoder_kl_wan.py",
            "AutoencoderKLWan._decode",
            "out = torch.clamp(", "_KEPT.append(self._feat_map); {}", _KEPT,
        ),
        Regression(
            "codebook distances by broadcasting", "models/autoencoders/vae.py",
            "VectorQuantizer.forward",
            "torch.cdist(z_flattened, self.embedding.weight)",
            "(z_flattened[:, None] - self.embedding.weight).square().sum(-1)",
        ),
        Regression(
            "last image kept with its graph", "models/autoencoders/autoencoder_kl.py",
            "AutoencoderKL.decode",
            "decoded = self._decode(z).sample",
            "decoded = type(self).last = self._decode(z).sample",
        ),
        Regression(
            "saving copies the weights on the card", "models/modeling_utils.py",
            "ModelMixin.save_pretrained",
            "model_to_save.state_dict()", "{k: v.clone() for k, v in {}.items()}",
        ),
        Regression(
            "rotary table built for the longest sequence",
            "models/transformers/transformer_flux.py", "FluxPosEmbed.forward",
            "pos = ids.float()", "{}; _table(sum(self.axes_dim), ids.device)",
            "_table = __import__('functools').cache("
            "lambda width, device: torch.zeros(2**17, width, device=device))",
        ),
    ],
    "timm": [
        Regression(
            "fused attention turned off", "layers/attention.py", "Attention.forward",
            "if self.fused_attn:", "if False:",
        ),
        Regression(
            "activation in double precision", "layers/mlp.py", "Mlp.forward",
            "self.act(x)", "self.act(x.double()).to(x.dtype)",
        ),
        Regression(
            "block's output kept on the module", "models/resnet.py", "BasicBlock.forward",
            "x = self.act2(x)", "{}; self.features = x.detach().clone()",
        ),
        Regression(
            "layer norm spelled out", "layers/norm.py", "LayerNorm2d.forward",
            "F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)",
            "(x - x.mean(-1, True)) / (x.var(-1, False, True) + self.eps).sqrt()"
            " * self.weight + self.bias",
        ),
        Regression(
            "gate repeated in place of broadcast", "layers/squeeze_excite.py", "SEModule.forward",
            "self.gate(x_se)", "{}.repeat(1, 1, *x.shape[2:])",
        ),
        Regression(
            "statistics logged with their graph", "models/convnext.py", "ConvNeXtBlock.forward",
            "x = self.conv_dw(x)", "{}; _KEPT.append(x.abs().mean())", _KEPT,
        ),
        Regression(
            "checkpointing skips all but one block", "models/_manipulate.py", "checkpoint_seq",
            "end = -1", "{}; num_checkpointed, skip_last = 1, True",
        ),
        Regression(
            "input padded by a copy", "layers/std_conv.py", "ScaledStdConv2d.forward",
            "F.conv2d(x,", "F.conv2d(F.pad(x, (0, 0, 0, 0)),",
        ),
        Regression(
            "expansion held in a reference cycle", "models/_efficientnet_blocks.py",
            "InvertedResidual.forward",
            "x = self.conv_pw(x)", "{}; debug = dict(x=x.detach().clone()); debug['all'] = debug",
        ),
    ],
    "peft": [
        Regression(
            "delta weight built in every pass", "tuners/lora/layer.py", "Linear.forward",
            "lora_A = self.lora_A[active_adapter]",
            "{}; delta = self.get_delta_weight(active_adapter)",
        ),
        Regression(
            "DoRA's convolution in double precision", "tuners/lora/dora.py",
            "_DoraConvNdLayer.forward",
            "(mag_norm_scale - 1) * base_result",
            "((mag_norm_scale - 1).double() * base_result.double()).to(base_result.dtype)",
        ),
        Regression(
            "shared projections copied by each layer", "tuners/pvera/layer.py", "Linear.forward",
            "pvera_A = self.pvera_A[active_adapter]", "{}.clone()",
        ),
        Regression(
            "rotations cached without bound", "tuners/boft/layer.py", "Conv2d.forward",
            "boft_scale = boft_s * boft_scale", "{}; _KEPT.append(boft_rotation)", _KEPT,
        ),
        Regression(
            "LoKr keeps its last input", "tuners/lokr/layer.py", "Conv2d._get_delta_activations",
            "base_layer = self.get_base_layer()", "{}; self.last_input = input.clone()",
        ),
        Regression(
            "outputs kept with their graph", "peft_model.py", "PeftModel.forward",
            "return self.get_base_model()(*args, **kwargs)",
            "_KEPT.append(self.get_base_model()(*args, **kwargs)); return _KEPT[-1]", _KEPT,
        ),
    ],
    "accelerate": [
        Regression(
            "each rank keeps its first weights", "accelerator.py", "Accelerator.prepare_model",
            "device_ids, output_device = [self.local_process_index], self.local_process_index",
            "{}; self.initial = [each.detach().clone() for each in model.parameters()]",
        ),
        Regression(
            "gathered tensors kept", "utils/operations.py", "_gpu_gather",
            "gather_op(output_tensors, tensor)", "{}; _KEPT.append(output_tensors)", _KEPT,
        ),
        Regression(
            "dispatched models registered", "big_modeling.py", "dispatch_model",
            "model.hf_device_map = dict(device_map)", "{}; _KEPT.append(model)", _KEPT,
        ),
        Regression(
            "offloaded weights stay on the card", "hooks.py", "AlignDevicesHook.post_forward",
            "self._offload_weights(module)",
            "_KEPT.extend(module.parameters(recurse=False)); {}", _KEPT,
        ),
        Regression(
            "moved weights checked for NaN", "utils/modeling.py", "set_module_tensor_to_device",
            "new_value = old_value.to(device, non_blocking=non_blocking)",
            "{}; has_nan = new_value.isnan().any()",
        ),
    ],
}
# fmt: on
