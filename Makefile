PYTHON ?= python3
BIN := .venv/bin
export PATH := $(PATH):$(CURDIR)/.tools/bin

.PHONY: demo test test-runs test-ranks test-pretend-gpu test-gpu-test test-long test-chaos test-browser test-vllm test-published lint test-cluster kernels same-bits bench chaos kills docs install constraints

demo: .venv/.installed
	$(BIN)/rlk run rloo

test: .venv/.installed-dev
	@command -v helm >/dev/null || $(BIN)/python tools/fetch.py helm
	$(BIN)/pytest -q -n 2 --dist worksteal $(ARGS)

test-ranks: .venv/.installed-dev
	$(BIN)/pytest -q -m 'ranks and not long' tests/conformance tests/engine/distributed tests/sdk $(ARGS)

# Only the files that name the marker are collected, since collecting a file imports what it tests.
test-runs: .venv/.installed-dev
	$(BIN)/pytest -q -m 'whole_runs and not long and not ranks and not vllm' $$(grep -rl --include='test_*.py' mark.whole_runs tests) $(ARGS)

test-pretend-gpu: .venv/.installed-dev
	$(BIN)/pytest -q -m pretend_gpu $$(grep -rl --include='test_*.py' mark.pretend_gpu tests) $(ARGS)

test-gpu-test: .venv/.installed-dev
	$(BIN)/pytest -q -m long tests/cli/test_gpu_test.py $(ARGS)

test-long: .venv/.installed-dev
	$(BIN)/pytest -q -m long $(ARGS)

test-chaos: .venv/.installed-dev
	$(BIN)/pytest -q -m long tests/supervisor/test_signals_and_failures.py tests/conformance/test_exact.py::test_a_short_run_of_the_kills_script

test-browser: .venv/.installed-dev
	$(BIN)/pytest -q -m browser tests/runs/reporting $(ARGS)

test-vllm: .venv/.installed-dev
	[ -n "$$RLK_VLLM" ] || tools/vllm_on_cpus.sh
	RLK_VLLM=$${RLK_VLLM:-$(CURDIR)/.tools/vllm/bin/vllm} $(BIN)/pytest -q -m vllm tests/text/vllm $(ARGS)

test-published: .venv/.installed-dev
	tools/openenv.sh
	tools/verifiers.sh
	$(BIN)/pytest -q -m published $$(grep -rl --include='test_*.py' mark.published tests) $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/fetch.py actionlint
	.tools/bin/actionlint .github/workflows/*.yaml docs/examples/rerun.yaml

# Needs root on Debian or Ubuntu; see CONTRIBUTING.md.
test-cluster: .venv/.installed-dev
	$(BIN)/python tools/fetch.py helm helm3 kubernetes
	$(BIN)/pytest -q tests/cluster/test_chart.py -k helm3
	tests/cluster/run.sh $(ARGS)

kernels: .venv/.installed-dev
	$(BIN)/python tools/compile_kernels.py

same-bits: .venv/.installed-dev
	$(BIN)/python tools/same_bits.py $(or $(COMMIT),HEAD) $(ARGS)

bench: .venv/.installed-dev
	$(BIN)/python benchmarks/speed.py $(ARGS)

chaos: .venv/.installed-dev
	$(BIN)/python benchmarks/chaos.py $(ARGS)

# The small file system that it fills is mounted in a namespace of its own.
kills: .venv/.installed-dev
	unshare --map-root-user --mount sh -c 'mount -t tmpfs -o size=64m tmpfs /mnt && $(BIN)/python benchmarks/kills.py --volume /mnt $(ARGS)'

docs: .venv/.installed-dev
	$(BIN)/python tools/reference.py

install: .venv/.installed-dev
	@command -v helm >/dev/null || $(BIN)/python tools/fetch.py helm

# Pin what is installed now, and what the image adds to it: the CUDA libraries that PyPI's torch needs on Linux.
# The local label is dropped, so that one pin serves torch's CPU and CUDA builds. 3.11.2 is Debian 12's Python.
constraints:
	$(BIN)/pip install --quiet --upgrade --target .tools/uv uv
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > .tools/installed.txt
	.tools/uv/bin/uv pip compile pyproject.toml --quiet --extra dev --extra hybrid --constraints .tools/installed.txt --no-header --no-annotate \
		--python-version 3.11.2 --python-platform x86_64-manylinux_2_28 --output-file constraints.txt

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ .venv/.installed

$(BIN)/python:
	$(PYTHON) -m venv .venv
