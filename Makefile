# Every target does its own set-up. docs/development.md describes them.
PYTHON ?= python3
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
TOOL_PACKAGES := kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 kubernetes-helm \
	etcd coredns cni-plugins runc prometheus seaweedfs

BIN := .venv/bin
DEMO_VENV := .venv/installed-all
VENV := .venv/installed
TOOLS := .tools/installed
GPU_PACKAGES := .gpu-packages
# A job's command is `python`, which must be the one that has Steadystep.
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Or each of the many processes that the tests start would compile its modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test-unit test test-gpu gpu-packages test-examples test-versions chaos bench lint venv tools images e2e \
	cluster cluster-shell cluster-down

demo: RUNS := runs/demo-$(shell date +%Y%m%d-%H%M%S)
demo: $(DEMO_VENV)
	$(BIN)/steadystep run examples/demo.yaml --output $(RUNS)/resized --resize 80:3,160:2
	$(BIN)/steadystep run examples/demo.yaml --output $(RUNS)/fixed
	$(BIN)/steadystep compare $(RUNS)/resized $(RUNS)/fixed
	$(BIN)/steadystep plot $(RUNS)/resized $(RUNS)/fixed --output $(RUNS)/plot.png

test-unit: $(VENV)
	$(BIN)/pytest -m unit $(ARGS)

test: $(VENV)
	@$(MAKE) --no-print-directory tools \
		|| echo "Going on. Tests whose programs are not on PATH will be skipped, and listed at the end."
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder $(ARGS)

# With the machine's own Python and torch, and no set-up.
test-gpu:
	PYTHONPATH="$(CURDIR)/trainer:$(CURDIR)/operator:$(CURDIR)/$(GPU_PACKAGES)" \
		$(PYTHON) benchmarks/peers/on_one_gpu.py $(ARGS)

# What it needs beside torch and numpy, to be carried to a machine with no network.
gpu-packages: PYTHON_VERSION ?= 3.12
gpu-packages:
	$(PYTHON) -m pip install --quiet --upgrade --no-compile --only-binary=:all: --python-version=$(PYTHON_VERSION) \
		--target=$(GPU_PACKAGES) psutil pydantic pytest pytest-timeout pytest-xdist pyyaml rich tqdm typer

test-examples: $(VENV)
	$(BIN)/pytest tests/examples/on_pretrained_models.py -rP $(ARGS)

test-versions: $(VENV)
	PYTHONPATH=tests $(BIN)/python -m versions --conda="$(CONDA)" $(ARGS)

chaos: SEED ?= 1
chaos: $(VENV)
	$(BIN)/pytest -n 2 tests/chaos --chaos-seed=$(SEED) --chaos-jobs=50 --chaos-large-jobs=28 \
		--chaos-resizes=200 -rP $(ARGS)

bench: $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --requirement benchmarks/peers/requirements.txt
	$(BIN)/python benchmarks/peers $(ARGS)

lint: $(VENV)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy -p e2e.harness -m e2e.__main__ -m e2e.images
	$(BIN)/lint-imports

venv: $(VENV)

tools: $(TOOLS)

ifdef E2E_KUBECONFIG
e2e: $(VENV)
	$(BIN)/python -m e2e test --kubeconfig="$(E2E_KUBECONFIG)" --operator-image="$(E2E_OPERATOR_IMAGE)" \
		--trainer-image="$(E2E_TRAINER_IMAGE)" --storage-class="$(E2E_STORAGE_CLASS)" $(ARGS)
else
e2e: $(VENV) $(TOOLS)
	$(BIN)/python -m e2e test $(ARGS)
endif

images: $(BIN)/pip
	$(BIN)/python -m e2e.images

cluster: $(VENV) $(TOOLS)
	$(BIN)/python -m e2e up

cluster-shell: $(VENV)
	@$(BIN)/python -m e2e enter

cluster-down: $(VENV)
	$(BIN)/python -m e2e down

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11 or later: set PYTHON=...")'
	$(PYTHON) -m venv .venv

# The demo needs fewer packages than the rest, which need all of the demo's too.
$(DEMO_VENV): EXTRA := all
$(VENV): EXTRA := dev
$(DEMO_VENV) $(VENV): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet $(INSTALL_FLAGS) --constraint constraints.txt --editable '.[$(EXTRA)]'
	@touch $(DEMO_VENV) $@

$(TOOLS):
	@test -n "$(CONDA)" || { echo "To fetch etcd, kube-apiserver, kubectl and helm, install micromamba" \
		"(https://mamba.readthedocs.io) and run 'make tools'."; exit 1; }
	"$(CONDA)" $(if $(wildcard .tools/conda-meta),install,create) --yes --quiet --prefix "$(CURDIR)/.tools" \
		--override-channels --channel conda-forge $(TOOL_PACKAGES)
	@touch $@
