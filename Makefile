PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TOY := runs/toy
WORLD := tworoom
EPISODES := 400
TESTS := 50
LEWM := runs/lewm/$(WORLD)

.PHONY: demo study lewm test lint python

demo: $(VENV)/core  # train the toy model, and test it on impossible events beside the two controls
	$(BIN)/python train.py
	$(BIN)/python surprise.py > /dev/null
	$(BIN)/python surprise.py --untrained 0 > /dev/null
	$(BIN)/python surprise.py --copy > /dev/null
	$(BIN)/python -m extras.figures --animate $(TOY)/checkpoint.pt --out $(TOY)
	$(BIN)/python stats.py $(TOY)/toy.jsonl $(TOY)/toy-untrained0.jsonl $(TOY)/toy-copy.jsonl --out $(TOY)

study: $(VENV)/core  # the whole paper at toy scale, two runs at a time; stop it and go on at will
	OMP_NUM_THREADS=1 $(MAKE) -j 2 -f extras/study.mk PYTHON=$(BIN)/python

lewm: $(VENV)/record  # record a world, train a small LeWorldModel on it, probe it and surprise it
	$(BIN)/python -m extras.record $(WORLD) --resolution 64 --episodes $(EPISODES)
	$(BIN)/python -m extras.record $(WORLD) --resolution 64 --episodes $(TESTS) --test
	$(BIN)/python -m extras.lewm train --data $(LEWM).h5 --checkpoint $(LEWM) --size small
	$(BIN)/python -m extras.lewm latents --data $(LEWM).h5 --checkpoint $(LEWM)
	$(BIN)/python -m extras.lewm surprise --data $(LEWM)-test.h5 --checkpoint $(LEWM) --out $(LEWM)/test.jsonl
	$(BIN)/python probe.py --latents $(LEWM)/$(WORLD)-latents.npz --out $(LEWM)
	$(BIN)/python stats.py $(LEWM)/test.jsonl --out $(LEWM)

test: $(VENV)/test
	$(BIN)/python -m pytest -q

lint: $(VENV)/test $(VENV)/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy __init__.py  # apart, because mypy takes it for __main__.py's twin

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
