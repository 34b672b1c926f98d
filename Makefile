PYTHON ?= python3
BIN := .venv/bin
DEMO := examples/test_distilgpt2.py
RECORDING ?= recording.json
VLLM ?= 0.33 0.36
VLLM_TESTS ?= examples/vllm tests/servers/test_real_vllm.py \
	tests/test_docs.py::test_the_server_guide_runs_vllm
GPU ?= --gpumem-simulate=a100-40gb:2 --gpumem-value-limit=0

.PHONY: demo test hardware vllm
.NOTPARALLEL: vllm
.PRECIOUS: .venv-vllm/%/.installed
.DELETE_ON_ERROR:

demo: .venv/.models
	$(BIN)/python examples/demo.py $(DEMO)

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

# In the Python at hand, with nothing installed. A simulation reaches it through PYTHONPATH.
hardware:
	PYTHONPATH="$${PYTHONPATH:+$$PYTHONPATH:}$(CURDIR)" $(PYTHON) -m pytest_gpumem trial --json="$(RECORDING)"

vllm: $(VLLM:%=vllm-%)

# Importing vLLM without cached bytecode takes twice as long. On real cards: make vllm GPU=
vllm-%: .venv-vllm/%/.installed
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 .venv-vllm/$*/bin/pytest $(VLLM_TESTS) $(GPU) \
		--gpumem-trace -o gpumem_own_code=vllm --xfail-tb --tb=short --show-capture=no \
		--disable-warnings --durations=6

# vLLM pins its own torch. uv stores once the 7 GB that two releases have in common.
.venv-vllm/%/.installed: pyproject.toml | .venv-vllm/uv/bin/uv
	$| venv --allow-existing --python .venv-vllm/uv/bin/python $(@D)
	$| pip install --quiet --python $(@D) --editable ".[models]" "vllm==$*.*" vllm-bnb-plugin
	touch $@

.venv-vllm/uv/bin/uv:
	$(PYTHON) -m venv .venv-vllm/uv
	.venv-vllm/uv/bin/pip install --quiet uv

.venv/.models: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable ".[models]"
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable ".[dev]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
