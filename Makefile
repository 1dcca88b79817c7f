PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/ready
TORCHES := $(VENV)/torches
NCCL := $(VENV)/nccl
LAB := tests/system/nccl/lab/gpu-lab
CONDA ?= micromamba
ROUNDS ?= 20
PROGRAMS ?= 1000
RESULTS ?= gpu-results
WHEELS := build/wheels
RUNNER := pytest pytest-xdist hypothesis
DEEPSPEED := deepspeed==0.20.3
FOR_DEEPSPEED := setuptools wheel ninja py-cpuinfo pydantic hjson msgpack einops tqdm packaging
MEGATRON := megatron-core==0.16.1
TRAINERS := $(VENV)/trainers
TORCHTITAN := torchtitan==0.4.0 spmd_types==0.3.1 torch_remat==0.2.2 torch_checkpointing==0.1.1 attn-gym==0.0.17
FOR_TORCHTITAN := grain==0.2.18 renderers==0.1.12 datasets==5.2.0 tensorboard httpx
WITHOUT_DEPS := --quiet --no-deps --no-build-isolation

# The quoted items of a list in pyproject.toml.
requirements = $(shell sed -n '/^$(1) = \[/{:more; /\]$$/!{N; b more}; p}' pyproject.toml | grep -o '"[^"]*"')

# ARGS goes to pytest. If it names files or directories, only they run; pytest then ignores `testpaths`.
NAMED_PATHS = $(foreach word,$(ARGS),$(wildcard $(firstword $(subst ::, ,$(word)))))
NAMED_TESTS = $(filter tests tests/% ./tests/% $(CURDIR)/tests/%,$(NAMED_PATHS))
# $(call select,DEFAULT PATHS[,DEFAULT MARKERS]) gives the arguments that choose a target's tests.
select = -o testpaths='$(1)' $(if $(2),$(if $(NAMED_TESTS),,-m '$(2)')) $(ARGS) $(ALLOW_EMPTY)
SUITES := cluster frameworks versions nccl
NAMED_SUITES = $(strip $(foreach suite,$(SUITES),$(if $(findstring tests/system/$(suite),$(NAMED_TESTS)),test-$(suite))))

.PHONY: demo demo-nccl test test-generated test-integration test-all test-nccl test-gpu gpu-wheels test-cluster \
	test-frameworks test-versions install install-frameworks install-versions install-nccl soak soak-generated lint bench \
	screenshot clean

# Exit status 124 means that nccl-doctor ended the job, which is what the demo is meant to show.
demo: $(READY)
	$(BIN)/nccl-doctor run --kill-after 0 -- \
		$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 scenarios/uneven_batches.py; \
		test $$? -eq 124

demo-nccl: $(READY) $(NCCL)/2.16.0/ready
	GPULAB_VENV=$(NCCL)/2.16.0 $(LAB) $(BIN)/nccl-doctor run --kill-after 0 -- \
		torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 scenarios/extra_collective.py; \
		test $$? -eq 124

# The unit tests and a few real hangs. Tests with generated inputs try a fifth of their usual number.
test: $(READY)
	$(BIN)/pytest -n 3 --hypothesis-profile quick $(call select,tests/unit tests/integration,unit or smoke)

# The tests with generated inputs, which are mostly simulated NCCL jobs, at their full number.
test-generated: $(READY)
	$(BIN)/pytest -n 2 $(call select,tests/unit,hypothesis)

# The other real jobs on gloo, the TUI, installation and shell completion. Jobs often wait, so workers outnumber cores.
test-integration: $(READY)
	$(BIN)/pytest -n 4 $(call select,tests/integration tests/system/test_*.py,not smoke)

# Everything but the soak test. pytest exits with 5 in a suite where ARGS selects nothing, which is no failure here.
test-all: ALLOW_EMPTY = $(if $(ARGS),|| test $$? -eq 5)
test-all: $(if $(NAMED_TESTS),$(or $(NAMED_SUITES),test),test $(addprefix test-,generated integration $(SUITES)))

# Needs g++ 12 or later, and 12 GB for two CUDA builds of torch. It uses no GPU: see docs/gpu-lab.md.
test-nccl: install-nccl
	$(BIN)/pytest -n 5 $(call select,tests/system/nccl)

# The same tests on real GPUs, with the torch of $(PYTHON). With no network, it needs the wheels of `make gpu-wheels`.
test-gpu: $(VENV)/gpu/ready
	NCCL_DOCTOR_GPU_PYTHON=$$(command -v $(PYTHON)) NCCL_DOCTOR_RESULTS=$(RESULTS) \
		$(VENV)/gpu/bin/pytest -n 5 $(call select,tests/system/nccl)

# FOR=3.12 is for a machine with another Python than this one's.
gpu-wheels:
	$(PYTHON) -m pip download --quiet --only-binary :all: $(if $(FOR),--python-version $(FOR)) --dest $(WHEELS) \
		$(call requirements,dependencies) setuptools wheel $(RUNNER)

# Needs root and Debian: it installs Slurm if that is missing, and starts a cluster in namespaces for each test.
test-cluster: $(VENV)/deepspeed
	tests/system/cluster/slurm-lab install
	$(BIN)/pytest -n 2 $(call select,tests/system/cluster)

# Needs the same, since the DeepSpeed, Megatron and JAX jobs run on that cluster.
test-frameworks: install-frameworks
	tests/system/cluster/slurm-lab install
	$(BIN)/pytest -n 2 $(call select,tests/system/frameworks)

# Needs micromamba, or CONDA=conda. Each torch comes from conda-forge, under a Python other than the tool's.
test-versions: install-versions
	$(BIN)/pytest -n 3 $(call select,tests/system/versions)

# Repeats the healthy jobs on a busy machine, to find false alarms. ROUNDS=1 runs each once.
soak: install-frameworks soak-generated
	SOAK_ROUNDS=$(ROUNDS) $(BIN)/pytest -n 6 -p tests.support.soak $(call select,tests/system/soak tests/integration,soak)

# Runs generated programs with a known fault or a harmless pause, on gloo and in the GPU lab, and prints the counts.
soak-generated: $(READY) $(NCCL)/2.14.1/ready $(NCCL)/2.16.0/ready
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/python -m tests.system.soak.generated $(PROGRAMS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# pip compiles a package when it installs it, but not in editable mode.
bench: $(READY) $(NCCL)/2.14.1/ready $(NCCL)/2.16.0/ready
	$(BIN)/python -m compileall -q nccl_doctor
	$(BIN)/python -m benchmarks.probe_cost
	$(BIN)/python -m benchmarks.nccl_cost
	$(BIN)/python -m benchmarks.stragglers
	$(BIN)/python -m benchmarks.start_up
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.time_to_verdict
	$(BIN)/python -m benchmarks.analysis_scale
	$(BIN)/python -m benchmarks.text
	$(BIN)/python -m benchmarks.timeouts
	$(BIN)/python -m benchmarks.dumps
	$(BIN)/python -m benchmarks.cluster_scale
	$(BIN)/python -m benchmarks.pooling_scale
	$(BIN)/python -m benchmarks.tui

screenshot: $(READY)
	$(BIN)/nccl-doctor run --run-dir nccl-doctor-runs/screenshot --kill-after 0 -- \
		$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 scenarios/uneven_batches.py; \
		test $$? -eq 124
	$(BIN)/python -m benchmarks.screenshot nccl-doctor-runs/screenshot docs/tui.svg

# The test targets install what they need. These targets do only that, so that CI can do it while other tests run.
install: $(READY)
install-frameworks: $(VENV)/frameworks
install-versions: $(READY) $(TORCHES)/2.1 $(TORCHES)/2.4 $(TORCHES)/newest
install-nccl: $(READY) $(NCCL)/2.14.1/frameworks $(NCCL)/2.16.0/frameworks $(TRAINERS)/ready

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[scenarios,dev]'
	touch $@

# DeepSpeed is installed without its own requirements, which would bring CUDA's packages.
$(VENV)/deepspeed: $(READY)
	$(BIN)/pip install --quiet $(FOR_DEEPSPEED)
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(BIN)/pip install $(WITHOUT_DEPS) $(DEEPSPEED)
	touch $@

# Megatron is installed without its requirements, for the same reason. JAX gets an environment without torch.
$(VENV)/frameworks: $(VENV)/deepspeed
	$(BIN)/pip install --quiet --editable '.[scenarios,frameworks]' pybind11
	$(BIN)/pip install $(WITHOUT_DEPS) $(MEGATRON)
	$(PYTHON) -m venv $(VENV)/jax
	$(VENV)/jax/bin/pip install --quiet jax==0.10.2 jaxlib==0.10.2
	touch $@

$(NCCL)/2.14.1/ready: EXTRA := nccl-2-14
$(NCCL)/2.16.0/ready: EXTRA := nccl-2-16
$(NCCL)/%/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile $(call requirements,$(EXTRA))
	GPULAB_VENV=$(@D) $(LAB)
	touch $@

$(NCCL)/%/frameworks: $(NCCL)/%/ready
	$(@D)/bin/pip install --quiet $(FOR_DEEPSPEED) psutil pybind11
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(@D)/bin/pip install $(WITHOUT_DEPS) $(DEEPSPEED) $(MEGATRON)
	touch $@

# Transformers and torchtitan for the GPU lab, in a folder that the tests put on PYTHONPATH. Packages that require torch
# or CUDA's are installed without their requirements. torchtitan asks for an older datasets than Transformers can share
# a folder with, but its scenario only imports that package.
$(TRAINERS)/ready: | $(READY)
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-compile --target $(@D) --no-deps $(TORCHTITAN) accelerate==1.16.0
	$(BIN)/pip install --quiet --no-compile --target $(@D) $(FOR_TORCHTITAN) transformers==5.27.1
	touch $@

$(VENV)/gpu/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(if $(wildcard $(WHEELS)),--no-index --find-links $(WHEELS)) --editable . $(RUNNER)
	touch $@

$(TORCHES)/2.1: PACKAGES := python=3.10 'pytorch=2.1=cpu*' 'numpy<2'
$(TORCHES)/2.4: PACKAGES := python=3.9 'pytorch=2.4=cpu*' numpy
$(TORCHES)/newest: PACKAGES := 'pytorch[version=">=2.14,<2.17",build=cpu*]' 'python>=3.13' numpy
$(TORCHES)/%: | $(READY)
	$(CONDA) create --yes --quiet --prefix $(abspath $@) --override-channels --channel conda-forge $(PACKAGES) \
		|| { rm -rf $@; exit 1; }

clean:
	rm -rf $(VENV) nccl-doctor-runs

# Gloo otherwise binds to whatever the host's name resolves to, which may be unreachable.
export GLOO_SOCKET_IFNAME ?= lo
export OMP_NUM_THREADS ?= 1
