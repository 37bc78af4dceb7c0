# The paper's experiments at toy scale, by the ordinary commands. `make study` runs this file.
# A finished run leaves a .done file, and an unfinished one goes on where it stopped.

S := runs/study
SEEDS := seed0 seed1 seed2 seed3 seed4
UNTRAINED := $(addprefix untrained,$(shell seq 0 19))

# Every other run differs from seed0 by its flags alone.
RUNS := $(SEEDS) block causal random small large clips300 clips3000 steps375 steps750 steps3000 pixels
$(S)/seed%.done: FLAGS = --seed $(@:$(S)/seed%.done=%)
$(S)/clips%.done: FLAGS = --clips $(@:$(S)/clips%.done=%)
$(S)/steps%.done: FLAGS = --steps $(@:$(S)/steps%.done=%)
$(S)/block.done $(S)/causal.done $(S)/random.done: FLAGS = --mask $*
$(S)/small.done $(S)/large.done: FLAGS = --size toy-$*
$(S)/pixels.done: FLAGS = --target pixels

scores = $(1:%=$(S)/%.jsonl)
# $(call compare,FOLDER,RUNS): the table and the figures of some runs, each under its own name
compare = $(PYTHON) stats.py $(call scores,$2) --out $(S)/results/$1 && \
	$(PYTHON) -m extras.figures $(foreach run,$2,--model $(run) $(call scores,$(run))) --out $(S)/results/$1

results: $(patsubst %,$(S)/%.done,$(RUNS) $(UNTRAINED) copy)
	$(PYTHON) stats.py $(call scores,$(SEEDS)) --vs $(call scores,$(UNTRAINED)) --out $(S)/results/models
	$(PYTHON) -m extras.figures --model latent $(call scores,$(SEEDS)) --model pixels $(S)/pixels.jsonl \
		--model copy $(S)/copy.jsonl --model untrained $(call scores,$(UNTRAINED)) --out $(S)/results/models
	$(call compare,targets,seed0 pixels copy)
	$(call compare,masks,seed0 block causal random)
	$(call compare,sizes,small seed0 large)
	$(call compare,clips,clips300 clips3000 seed0)
	$(call compare,steps,steps375 steps750 seed0 steps3000)

$(RUNS:%=$(S)/%.done): $(S)/%.done:
	$(PYTHON) train.py $(FLAGS) --out $(S)/$*
	$(PYTHON) surprise.py --checkpoint $(S)/$* --out $(S)/$*.jsonl > /dev/null
	touch $@

$(S)/untrained%.done: | $(S)/seed0.done
	$(PYTHON) surprise.py --checkpoint $(S)/seed0 --untrained $* --out $(S)/untrained$*.jsonl > /dev/null
	touch $@

$(S)/copy.done: | $(S)/seed0.done
	$(PYTHON) surprise.py --checkpoint $(S)/seed0 --copy --out $(S)/copy.jsonl > /dev/null
	touch $@
