PYTHON ?= python3
BIN := .venv/bin
UV := .venv-uv/bin/uv
# Without cached bytecode, each of the many imports of torch takes three times as long.
INSTALL := $(UV) pip install --quiet --compile-bytecode
PYTEST := pytest -n 2 --dist worksteal
OLDER_TORCH ?= 2.11 2.14
OLDER_TESTS ?= tests/measure tests/judge
DEMO := examples/test_distilgpt2.py
RECORDING ?= recording.json
VLLM ?= 0.33 0.36
VLLM_TESTS ?= examples/vllm tests/servers/test_real_vllm.py \
	tests/test_docs.py::test_the_server_guide_runs_vllm
SGLANG ?= 0.5.23
GPU ?= --gpumem-simulate=a100-40gb:2 --gpumem-value-limit=0

.PHONY: demo test older-torch hardware vllm sglang
.NOTPARALLEL: older-torch vllm
.PRECIOUS: .venv-torch/%/.installed .venv-vllm/%/.installed .venv-sglang/%/.installed
.DELETE_ON_ERROR:

demo: .venv/.models
	$(BIN)/python examples/demo.py $(DEMO)

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST)

older-torch: $(OLDER_TORCH:%=torch-%)

torch-%: .venv-torch/%/.installed
	OMP_NUM_THREADS=1 .venv-torch/$*/bin/$(PYTEST) $(OLDER_TESTS)

# In the Python at hand, with nothing installed. A simulation reaches it through PYTHONPATH.
hardware:
	PYTHONPATH="$${PYTHONPATH:+$$PYTHONPATH:}$(CURDIR)" $(PYTHON) -m pytest_gpumem trial --json="$(RECORDING)"

vllm: $(VLLM:%=vllm-%)

# Importing vLLM without cached bytecode takes twice as long. On real cards: make vllm GPU=
vllm-%: .venv-vllm/%/.installed
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 .venv-vllm/$*/bin/pytest $(VLLM_TESTS) $(GPU) \
		--gpumem-trace -o gpumem_own_code=vllm --xfail-tb --tb=short --show-capture=no \
		--disable-warnings --durations=6
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 .venv-vllm/$*/bin/python examples/servers/demo.py vllm

sglang: .venv-sglang/$(SGLANG)/.installed
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(<D)/bin/python examples/servers/demo.py sglang

.venv-sglang/%/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(INSTALL) --python $(@D) --editable ".[models]" "sglang==$*"
	touch $@

# vLLM pins its own torch. uv stores once the 7 GB that two releases have in common.
.venv-vllm/%/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(INSTALL) --python $(@D) --editable ".[models]" "vllm==$*.*" vllm-bnb-plugin
	touch $@

.venv-torch/%/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(INSTALL) --python $(@D) --editable ".[dev]" "torch==$*.*"
	touch $@

.venv/.models .venv/.dev: .venv/.%: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(INSTALL) --python .venv --upgrade --editable ".[$*]"
	touch $@

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv
