PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TOY := runs/toy
WORLD := tworoom
EPISODES = $(if $(filter pusht,$(WORLD)),1000,400)
TESTS := 50
LEWM := runs/lewm/$(WORLD)

# Toy jobs are small, so several at once, with one thread each, beat one job with many threads.
TOGETHER := OMP_NUM_THREADS=1 $(MAKE) --silent --no-print-directory -j 4
SURPRISE := $(BIN)/python surprise.py > /dev/null
QUIETLY := TQDM_DELAY=1e9  # with no progress bar, since another job shows one

.PHONY: demo trained untrained copy emergence animation noise study lewm gpu test lint python

demo: $(VENV)/core  # train the toy model, and test it on impossible events beside the two baselines
	$(BIN)/python train.py --keep-every 300
	@$(TOGETHER) trained untrained emergence copy animation
	$(BIN)/python stats.py $(TOY)/toy.jsonl $(TOY)/toy-untrained0.jsonl $(TOY)/toy-copy.jsonl --out $(TOY)
	@echo "Next, run make noise, to see why a JEPA predicts representations and not pixels."

trained:
	$(SURPRISE)
untrained:
	$(QUIETLY) $(SURPRISE) --untrained 0
copy:
	$(QUIETLY) $(SURPRISE) --copy
emergence:
	$(QUIETLY) $(SURPRISE) --checkpoint $(TOY)/step*.pt --scenes 75
	$(BIN)/python -m extras.figures --emergence $(TOY)/toy-scenes75*.jsonl --out $(TOY)
animation:
	$(BIN)/python -m extras.figures --animate $(TOY)/checkpoint.pt --out $(TOY)

noise: $(VENV)/core  # train two models that predict pixels, and draw all three against camera noise
	@$(TOGETHER) noise-latent noise-raw-pixels noise-pixels
	$(BIN)/python -m extras.figures --noise --model latents $(TOY)/noise*.jsonl \
		--model "raw pixels" $(TOY)-raw-pixels/noise*.jsonl \
		--model "normalised pixels" $(TOY)-pixels/noise*.jsonl --out $(TOY)

noise-%: RUN = $(patsubst %-latent,%,$(TOY)-$*)
noise-%:
	$(BIN)/python train.py --target $* --out $(RUN)
	for level in 0 0.5 1 1.5; do \
		$(SURPRISE) --checkpoint $(RUN) --noise $$level --out $(RUN)/noise$$level.jsonl || exit; done

study: $(VENV)/core  # the whole paper at toy scale, two runs at a time; stop it and resume at will
	OMP_NUM_THREADS=1 $(MAKE) -j 2 -f extras/study.mk PYTHON=$(BIN)/python

lewm: $(VENV)/record  # record a world, train a small LeWorldModel on it, probe it and surprise it
	$(BIN)/python -m extras.record $(WORLD) --resolution 64 --episodes $(EPISODES)
	$(BIN)/python -m extras.record $(WORLD) --resolution 64 --episodes $(TESTS) --test
	$(BIN)/python -m extras.lewm train --data $(LEWM).h5 --checkpoint $(LEWM) --size small
	$(BIN)/python -m extras.lewm latents --data $(LEWM).h5 --checkpoint $(LEWM)
	$(BIN)/python -m extras.lewm surprise --data $(LEWM)-test.h5 --checkpoint $(LEWM) --out $(LEWM)/test.jsonl
	$(BIN)/python probe.py --latents $(LEWM)/$(WORLD)-latents.npz --out $(LEWM)
	$(BIN)/python stats.py $(LEWM)/test.jsonl --out $(LEWM)

DEVICE = $(shell $(BIN)/python -c 'import torch; print("cuda" if torch.cuda.is_available() else "cpu")')
TINY_cpu := --size toy --resolution 32

gpu: $(VENV)/test  # check CUDA, and time it. OFFICIAL=../vjepa2 adds Meta's code as a peer.
	$(if $(OFFICIAL),$(BIN)/python -m pip install -q timm einops)
	TEST_DEVICE=$(DEVICE) $(BIN)/python -m pytest -q tests/test_gpu.py
	$(BIN)/python -m extras.bench video quadruplet train --device $(DEVICE) $(TINY_$(DEVICE)) $(OFFICIAL:%=--official %)

test: $(VENV)/test
	$(BIN)/python -m pytest -q

lint: $(VENV)/test $(VENV)/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

SUPPORTED := -c 'import sys; sys.exit(sys.version_info < (3, 11, 4))'

python:  # keep an environment that has a supported Python, and otherwise make a new one
	@$(BIN)/python $(SUPPORTED) 2> /dev/null || $(PYTHON) $(SUPPORTED) || { \
		echo "error: $(PYTHON) is not Python 3.11.4 or later; name one, as in make PYTHON=python3.13"; \
		exit 1; }
	@$(BIN)/python $(SUPPORTED) 2> /dev/null || $(PYTHON) -m venv --clear $(VENV)

$(VENV)/pyvenv.cfg: python ;

$(VENV)/core: pyproject.toml $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/test $(VENV)/lint $(VENV)/record: $(VENV)/%: pyproject.toml $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
