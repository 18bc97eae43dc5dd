PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup demo test test-slow test-long test-frameworks bench-frameworks bench-finetuning chaos goodput test-gpu bench-gpu bench figures lint format stubs

setup: $(VENV)/.ready

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0 --editable .
	touch $@

$(VENV)/.ready: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# The models and optimizers of tests/resume. Transformers would import some of them, so they are kept apart.
.venv-libraries: | setup
	$(BIN)/pip install --quiet --no-deps --target $@ bitsandbytes==0.51.0 madgrad==1.3 omegaconf==2.4.0 peft==0.22.0 \
		pytorch_optimizer==4.1.1 torchao==0.18.0

# What the fine-tuning recipes in examples/ need besides those.
.venv-finetuning: | setup
	$(BIN)/pip install --quiet --no-deps --target $@ trl==1.21.0 diffusers==0.44.0 datasets==4.7.0 dill==0.4.0 \
		multiprocess==0.70.18 pyarrow pandas httpx httpcore importlib_metadata zipp pillow requests

.venv-timm: | setup
	$(BIN)/pip install --quiet --no-deps --target $@ pillow timm==1.0.32 torchvision==0.28.0

# Each framework has a folder of its own. None brings its dependencies, which would replace torch.
FRAMEWORKS := .venv-deepspeed .venv-megatron .venv-torchtitan

.venv-deepspeed: | setup
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(BIN)/pip install --quiet --no-deps --no-build-isolation --target $@ \
		deepspeed==0.19.8 einops hjson msgpack py-cpuinfo

# It declares Python 3.12, and runs on 3.11 too.
.venv-megatron: | setup
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python --python-version 3.12 --only-binary :all: \
		--target $@ megatron-core==0.19.2

.venv-torchtitan: | setup
	$(BIN)/pip install --quiet --no-deps --target $@ torchtitan==0.3.0 torch_checkpointing==0.1.1 spmd_types==0.2.3 \
		torchao==0.18.0 datasets==4.7.0 dill==0.4.0 multiprocess==0.70.18 pyarrow pandas httpx httpcore \
		tyro docstring_parser typeguard einops pillow tensorboard absl-py

demo: $(VENV)/.installed
	$(BIN)/flashckpt demo

# The tests start hundreds of agents, which should not each compile the source.
test: setup .venv-libraries
	$(BIN)/python -m compileall -q proto agent client
	$(BIN)/pytest --numprocesses 2 --dist worksteal --timeout 300 -m 'not (slow or long or frameworks)'

test-slow: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal --timeout 300 -m 'slow and not long'

test-long: setup .venv-libraries .venv-finetuning .venv-timm
	$(BIN)/pytest -m long --timeout 3600

test-frameworks: setup $(FRAMEWORKS)
	$(BIN)/pytest -m frameworks --timeout 600 tests/frameworks $(ARGS)

bench-frameworks: setup $(FRAMEWORKS)
	$(BIN)/python benchmarks/frameworks.py $(ARGS)

bench-finetuning: setup .venv-libraries
	$(BIN)/python benchmarks/finetuning.py $(ARGS)

goodput: setup
	$(BIN)/python benchmarks/goodput.py $(ARGS)

chaos: setup
	$(BIN)/pytest -m long -s tests/reliability/test_chaos.py

# These two install nothing: a GPU machine brings its own torch, and may have no network. It also lacks what
# other tests import, so only the files with GPU tests are collected. Each ends within eight minutes.
test-gpu bench-gpu: export PYTHONPATH := $(CURDIR)/agent:$(CURDIR)/client:$(CURDIR)/proto$(if $(PYTHONPATH),:$(PYTHONPATH))
GPU_DEADLINE := timeout --signal=INT --kill-after=15 460

test-gpu:
	$(GPU_DEADLINE) $(PYTHON) -m pytest -m gpu $$(grep -rl --include='test_*.py' 'mark\.gpu' tests) $(ARGS)

bench-gpu:
	$(GPU_DEADLINE) $(PYTHON) benchmarks/gpu.py $(ARGS)

# The peers get a folder of their own and none of their dependencies, so that they cannot replace torch.
.venv-peers: | setup
	-$(BIN)/pip install --quiet --no-deps --target $@ torch-checkpointing==0.1.1 dlrover==0.6.1 \
		deprecated nvidia-ml-py wrapt requests urllib3 idna certifi charset-normalizer

bench: setup .venv-peers
	$(BIN)/python benchmarks/compare.py --peers .venv-peers $(ARGS)

# Writes the figures of docs/performance.json into the README and the docs.
figures: setup
	$(BIN)/python benchmarks/publish.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Stubs from this generator run on every protobuf release that we admit; newer ones do not.
.venv-stubs/bin/python:
	$(PYTHON) -m venv .venv-stubs
	.venv-stubs/bin/pip install --quiet grpcio-tools==1.62.3 'setuptools<81'

stubs: .venv-stubs/bin/python
	$< -m grpc_tools.protoc -Iproto --python_out=proto --pyi_out=proto --grpc_python_out=proto \
		proto/flashckpt_proto/rpc/agent.proto
	$< -m grpc_tools.protoc -Iproto --python_out=proto --pyi_out=proto proto/flashckpt_proto/rpc/peer.proto
