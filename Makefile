# Each target does its own set-up. To choose another interpreter and environment:
#     make test PYTHON=python3.15 VENV=.venv315
# The training tests need 6 GB of PyTorch. To do without them:
#     make test TRAINING=no
# The cluster tests run where there are user namespaces and iproute2. To do without them:
#     make test CLUSTER=no
PINNED := python$(shell cat .python-version)
PYTHON ?= $(shell $(PINNED) -c '' 2>/dev/null && echo $(PINNED) || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
IN_USE := $(or $(wildcard $(BIN)/python),$(PYTHON))
# Ray and ONNX Runtime have no build for Python 3.15, so there their tests are left out.
ALL_EXTRAS := $(shell $(IN_USE) -c 'import sys; print("yes" if sys.version_info < (3, 15) else "no")')
TRAINING ?= $(ALL_EXTRAS)
CLUSTER ?= $(shell PATH="$$PATH:/usr/sbin" unshare --map-root-user --net ip link >/dev/null 2>&1 \
    && echo $(ALL_EXTRAS) || echo no)
PYTEST_ARGS ?=
# Many tests wait for a live camera, so one more process than cores keeps the cores busy.
JOBS ?= $(shell $(IN_USE) -c 'import os; print(min(os.cpu_count() + 1, 8))')

# The broker's directory comes last, and provides openssl where the system has none.
PYTEST = PATH="$$PATH:$(CURDIR)/build/broker/bin" $(BIN)/python -m pytest $(PYTEST_ARGS)
PARALLEL_PYTEST = $(PYTEST) --numprocesses $(JOBS) --dist loadfile \
    --ignore=tests/training --ignore=tests/cluster
INSTALL := $(BIN)/python -m pip install --quiet --editable
# Only Linux has the CUDA wheels that compile every kernel without a GPU.
TEST_EXTRAS := test$(if $(filter Linux,$(shell uname -s)),+nvrtc)
ifeq ($(ALL_EXTRAS),yes)
TEST_EXTRAS := $(TEST_EXTRAS)+classify+cluster
else
PYTEST += -m "not onnxruntime and not ray"
FAST_MARKERS := and not onnxruntime and not ray
endif
# STAMP+a+b marks the extras a and b as installed. The name changes when the dependencies do.
STAMP := $(VENV)/.installed-$(firstword $(shell sed '/^\[tool/,$$d' pyproject.toml | cksum))

.PHONY: demo test test-fast test-cluster test-training test-gpu lint mypy servers browser run-training-tests \
    require-python require-all-extras

demo: $(STAMP)+
	$(BIN)/flowprofile demo

test: $(STAMP)+$(TEST_EXTRAS) servers browser
	$(PARALLEL_PYTEST)
ifeq ($(CLUSTER),yes)
	$(MAKE) test-cluster
endif
ifeq ($(TRAINING),yes)
	$(MAKE) test-training
endif
ifeq ($(ALL_EXTRAS),no)
	@echo "The tests of classifiers and clusters were left out: they need $(PINNED)."
else ifeq ($(CLUSTER),no)
	@echo "The cluster tests were left out: they need Linux, user namespaces and iproute2."
endif

test-fast: $(STAMP)+$(TEST_EXTRAS)
	$(PARALLEL_PYTEST) -m "not slow $(FAST_MARKERS)"

# These tests share one cluster and measure its recovery times, so they run serially.
test-cluster: require-all-extras $(STAMP)+$(TEST_EXTRAS) servers
	$(PYTEST) tests/cluster

# PyTorch pins CUDA wheels of its own, so it gets an environment of its own.
test-training:
	$(MAKE) run-training-tests VENV=$(VENV)-train

run-training-tests: require-all-extras $(STAMP)+test+train
	$(PYTEST) tests/training

test-gpu: $(STAMP)+$(TEST_EXTRAS)+gpu servers browser
	$(PARALLEL_PYTEST) --require-gpu
	$(BIN)/flowprofile bench

lint: $(BIN)/mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow setuptools' package-dir table, so links give it the same layout.
mypy: $(BIN)/mypy
	@mkdir -p build/mypy/flowprofile
	@for layer in stream nodes tools; do ln -sfn ../../../$$layer build/mypy/flowprofile/$$layer; done
	MYPYPATH=build/mypy $(BIN)/mypy -p flowprofile

servers: | $(STAMP)+$(TEST_EXTRAS)
	@test -x build/servers/bin/mediamtx || command -v mediamtx >/dev/null \
	    || $(BIN)/python .ci/fetch_servers.py build/servers mediamtx \
	    || echo "The RTSP tests will fail: they need mediamtx on PATH or in build/servers/bin." >&2
	@test -x build/broker/sbin/mosquitto || PATH="$$PATH:/usr/sbin" command -v mosquitto >/dev/null \
	    || $(BIN)/python .ci/fetch_servers.py build/broker mosquitto \
	    || echo "The MQTT tests will fail: they need mosquitto on PATH or in build/broker/sbin." >&2

browser: | $(STAMP)+$(TEST_EXTRAS)
	@{ command -v chromium || command -v chromium-browser || command -v google-chrome; } >/dev/null \
	    || build/browser/chromium --version >/dev/null 2>&1 \
	    || .ci/fetch_browser.sh build/browser $(BIN)/python

$(STAMP)+: | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(STAMP)+%: | $(BIN)/pip
	$(INSTALL) ".[$$(echo $* | tr + ,)]"
	@touch $@

# mypy reads the types of the optional libraries.
$(BIN)/mypy: | require-all-extras $(BIN)/pip
	$(INSTALL) ".[lint,test,classify,cluster]"

$(BIN)/pip: | require-python
	$(PYTHON) -m venv $(VENV)

require-python:
	@$(IN_USE) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || { echo "flowprofile needs" \
	    "Python 3.14 or newer: delete any $(VENV), and try make PYTHON=$(PINNED)" >&2; exit 1; }

require-all-extras:
	@test "$(ALL_EXTRAS)" = yes || { echo "This needs Ray or ONNX Runtime, and so Python 3.14:" \
	    "try make PYTHON=$(PINNED) VENV=.venv314" >&2; exit 1; }
