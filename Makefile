SHELL := bash -o pipefail
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Set these on the command line. RUNS=runs/new starts afresh, and leaves earlier results as they are.
# For a quick trial, add STEPS=20 SCENES=30. Left empty, those two are each command's default.
RUNS := runs
STEPS :=
SCENES :=
WORLD := tworoom
EPISODES = $(if $(filter pusht,$(WORLD)),1000,400)

TOY := $(RUNS)/toy
LEWM := $(RUNS)/lewm/$(WORLD)
TRAIN := $(BIN)/python train.py $(STEPS:%=--steps %)
SURPRISE := $(BIN)/python surprise.py $(SCENES:%=--scenes %)

# Toy jobs are small, so several at once, with one thread each, beat one job with many threads.
TOGETHER := OMP_NUM_THREADS=1 $(MAKE) --silent --no-print-directory -j 4
QUIETLY := TQDM_DELAY=1000000  # with no progress bar, since another job shows one
# A job's own table is left out, since a table or figure of all comes at the end.
# All else that it says stays.
NO_TABLE := | sed '/^Pair accuracy on/,/^For intervals/d'

# No result is a target of make's. Each command knows whether its earlier results still hold, and
# resumes or refuses, so make always asks it.
.PHONY: demo trained untrained copy copy-latents emergence animation noise masks study lewm
.PHONY: gpu test test-slow lint python

# The demo keeps seven checkpoints along the way, and scores each on a few scenes.
KEEP_EVERY := $(if $(STEPS),$$(( ($(STEPS) + 6) / 7 )),300)
FEW := $(or $(SCENES),75)

demo: $(VENV)/core  # train the toy model, and test it on impossible events beside the baselines
	$(TRAIN) --keep-every $(KEEP_EVERY) --out $(TOY)
	@$(TOGETHER) trained untrained emergence copy-latents copy animation
	$(BIN)/python stats.py $(TOY)/toy.jsonl $(TOY)/toy-untrained0.jsonl $(TOY)/toy-copy.jsonl \
		$(TOY)/toy-copy-latents.jsonl --out $(TOY)
	@echo "Next, make noise shows why a JEPA predicts representations and not pixels, and"
	@echo "make masks shows physics emerge from masks that do not single out the future."

trained:
	$(SURPRISE) --checkpoint $(TOY) --out $(TOY)/toy.jsonl $(NO_TABLE)
untrained:
	$(QUIETLY) $(SURPRISE) --checkpoint $(TOY) --untrained 0 --out $(TOY)/toy-untrained0.jsonl $(NO_TABLE)
copy copy-latents:
	$(QUIETLY) $(SURPRISE) --checkpoint $(TOY) --$@ --out $(TOY)/toy-$@.jsonl $(NO_TABLE)
emergence:  # a run that was trained by hand may have kept no checkpoints along the way
ifneq ($(wildcard $(TOY)/step*.pt),)
	$(QUIETLY) $(BIN)/python surprise.py --checkpoint $(TOY)/step*.pt --scenes $(FEW) $(NO_TABLE)
	$(BIN)/python -m extras.figures --emergence $(TOY)/toy-scenes$(FEW)[.-]*jsonl --out $(TOY)
endif
animation:
	$(BIN)/python -m extras.show --animate --checkpoint $(TOY) --out $(TOY)

noise: $(VENV)/core  # train two models that predict pixels, and draw all three against camera noise
	@$(TOGETHER) noise-latent noise-raw-pixels noise-pixels
	$(BIN)/python -m extras.figures --noise --model latents $(TOY)/noise*.jsonl \
		--model "raw pixels" $(TOY)-raw-pixels/noise*.jsonl \
		--model "normalised pixels" $(TOY)-pixels/noise*.jsonl --out $(TOY)

noise-%: RUN = $(patsubst %-latent,%,$(TOY)-$*)
noise-%:
	$(TRAIN) --target $* $(if $(filter latent,$*),--keep-every $(KEEP_EVERY)) --out $(RUN)
	for level in 0 0.5 1 1.5; do \
		$(SURPRISE) --checkpoint $(RUN) --noise $$level --out $(RUN)/noise$$level.jsonl $(NO_TABLE) || exit; done

MASKS := $(RUNS)/masks
KINDS := block boxes random future
SOME := $(or $(SCENES),150)
ON_SOME := $(BIN)/python surprise.py --scenes $(SOME)

# The figure is against time, so only two jobs run at once, and each has a core to itself.
masks: $(VENV)/core  # train with four kinds of mask, and draw accuracy against training time
	OMP_NUM_THREADS=1 $(MAKE) --no-print-directory -j 2 $(KINDS:%=mask-%)
	for baseline in copy copy-latents "untrained "{0,1,2}; do \
		$(ON_SOME) --checkpoint $(MASKS)/boxes --$$baseline --out $(MASKS)/$${baseline/ /}.jsonl $(NO_TABLE) || exit; done
	$(BIN)/python -m extras.figures --minutes $(MASKS)/*.jsonl --out $(MASKS) \
		$(foreach kind,$(KINDS),--model $(kind) $(MASKS)/$(kind)/toy-scenes$(SOME)[.-]*jsonl)

# Each run keeps six checkpoints. Future masks get the steps of train.py's TOY, and the others
# those of its TOY_BOXES.
mask-%: LENGTH = $(or $(STEPS),$(if $(filter future,$*),2100,7200))
mask-%:
	$(BIN)/python train.py --mask $* --steps $(LENGTH) --keep-every $$(( ($(LENGTH) + 5) / 6 )) --out $(MASKS)/$*
	$(ON_SOME) --checkpoint $(MASKS)/$*/step*.pt $(NO_TABLE)

study: $(VENV)/core  # the whole paper at toy scale, two runs at a time; stop it and resume at will
	OMP_NUM_THREADS=1 $(MAKE) -j 2 -f extras/study.mk PYTHON=$(BIN)/python S=$(RUNS)/study \
		TRAIN="$(TRAIN)" SURPRISE="$(SURPRISE)"

RECORD = $(BIN)/python -m extras.record $(WORLD) --resolution 64

lewm: $(VENV)/record  # record a world, train a small LeWorldModel on it, probe it and surprise it
	$(RECORD) --episodes $(EPISODES) --out $(LEWM).h5
	$(RECORD) --episodes $(or $(SCENES),50) --test --out $(LEWM)-test.h5
	$(BIN)/python -m extras.lewm train --data $(LEWM).h5 --checkpoint $(LEWM) --size small $(STEPS:%=--steps %)
	$(BIN)/python -m extras.lewm latents --data $(LEWM).h5 --checkpoint $(LEWM)
	$(BIN)/python -m extras.lewm surprise --data $(LEWM)-test.h5 --checkpoint $(LEWM) --out $(LEWM)/test.jsonl
	$(BIN)/python probe.py --latents $(LEWM)/$(WORLD)-latents.npz --out $(LEWM)
	$(BIN)/python stats.py $(LEWM)/test.jsonl --out $(LEWM)

gpu: $(VENV)/test  # check CUDA, and time it. OFFICIAL=../vjepa2 adds Meta's code as a peer.
	$(if $(OFFICIAL),$(BIN)/python -m pip install -q timm einops)
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'there is no usable CUDA card'"
	TEST_DEVICE=cuda $(BIN)/python -m pytest -q tests/test_gpu.py
	$(BIN)/python -m extras.bench video quadruplet train --device cuda $(OFFICIAL:%=--official %)

test: $(VENV)/test
	$(BIN)/python -m pytest -q -m "not slow"

test-slow: $(VENV)/test  # the tests that start other processes, train for long, or build the package
	$(BIN)/python -m pytest -q -m slow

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
