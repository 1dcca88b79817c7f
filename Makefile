PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/ready

.PHONY: demo test lint bench clean

# Exit status 124 means that nccl-doctor ended the job, which is what the demo is meant to show.
demo: $(READY)
	$(BIN)/nccl-doctor run --kill-after 0 -- \
		$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 scenarios/uneven_batches.py; \
		test $$? -eq 124

test: $(READY)
	$(BIN)/pytest -n 3 --dist loadgroup $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# pip compiles a package when it installs it, but not in editable mode.
bench: $(READY)
	$(BIN)/python -m compileall -q nccl_doctor
	$(BIN)/python -m benchmarks.probe_cost
	$(BIN)/python -m benchmarks.time_to_verdict
	$(BIN)/python -m benchmarks.analysis_scale
	$(BIN)/python -m benchmarks.text
	$(BIN)/python -m benchmarks.dumps

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[scenarios,dev]'
	touch $@

clean:
	rm -rf $(VENV) nccl-doctor-runs

# Gloo otherwise binds to whatever the host's name resolves to, which may be unreachable.
export GLOO_SOCKET_IFNAME ?= lo
export OMP_NUM_THREADS ?= 1
