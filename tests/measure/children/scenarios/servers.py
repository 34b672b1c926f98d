"""A model served over loopback by a wider fixture's process."""

import contextlib
import http.client
import json
import subprocess
import sys

import pytest
from serve import LONGEST_PROMPT

from pytest_gpumem import Estimate

measured = pytest.mark.gpumem(baseline=False, max_residual=0)


@pytest.fixture(scope="module")
def post():
    with subprocess.Popen([sys.executable, "serve.py"], stdout=subprocess.PIPE) as server:
        port = int(server.stdout.readline())

        def post(path, **arguments):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("POST", f"/{path}", json.dumps(arguments))
                return json.load(connection.getresponse())

        yield post
        server.terminate()


@measured
@pytest.mark.parametrize("tokens", [512, 128])
def test_request(post, tokens):
    post("prefill", tokens=tokens, prompt_logprobs=True)


def test_not_measured(post):
    post("prefill", tokens=2048, prompt_logprobs=True)


@measured
def test_request_again(post):
    post("prefill", tokens=128, prompt_logprobs=True)


@measured
def test_no_request():
    pass


@measured
@pytest.mark.parametrize("program", ["faulty", "mended"])
def test_decoding(gpumem, post, program):
    sweep = gpumem.sweep(
        lambda steps: post("decode", steps=steps, autograd=program == "faulty"), steps=[8, 16, 32]
    )
    sweep.assert_growth("steps", max_order=0)


@pytest.mark.gpumem(baseline=False)
@pytest.mark.parametrize("program", ["faulty", "mended"])
def test_self_profile(gpumem, post, program):
    plan = post("profile_and_fill", prompt_logprobs=program == "mended")
    assert plan["cache"] > 0.8 * plan["total"]
    with gpumem.phase("serve", estimate=Estimate(plan["needed"])):
        post("prefill", tokens=LONGEST_PROMPT, prompt_logprobs=True)
