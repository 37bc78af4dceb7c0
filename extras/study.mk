# The paper's experiments at toy scale, by the ordinary commands. `make study` runs this file.
# A finished job leaves a .done file, and an unfinished one resumes where it stopped.

S := runs/study
LEVELS := 0.0 1.0 1.5  # of noise, besides the default
five = $(addprefix $1,0 1 2 3 4)
LATENT := $(call five,seed)
RAW := $(call five,raw)
NORMALISED := $(call five,normalised)
UNTRAINED := $(addprefix untrained,$(shell seq 0 19))
ABLATIONS := block causal random small large clips300 clips3000

# Every run differs from seed0 by these flags alone.
RUNS := $(LATENT) $(ABLATIONS) $(RAW) $(NORMALISED)
$(S)/seed%.done: FLAGS = --seed $(@:$(S)/seed%.done=%)
$(S)/raw%.done: FLAGS = --target raw-pixels --seed $(@:$(S)/raw%.done=%)
$(S)/normalised%.done: FLAGS = --target pixels --seed $(@:$(S)/normalised%.done=%)
$(S)/clips%.done: FLAGS = --clips $(@:$(S)/clips%.done=%)
$(S)/block.done $(S)/causal.done $(S)/random.done: FLAGS = --mask $*
$(S)/small.done $(S)/large.done: FLAGS = --size toy-$*
SWEPT := $(addprefix levels-,$(LATENT) $(RAW) $(NORMALISED))

scores = $(1:%=$(S)/%.jsonl)
at = $(1:%=$(S)/%/toy-noise$2.jsonl)
at_all_levels = $(call scores,$1) $(foreach level,$(LEVELS),$(call at,$1,$(level)))
# $(call compare,FOLDER,RUNS): the table and the figures of some runs, each under its own name
compare = $(PYTHON) stats.py $(call scores,$2) --out $(S)/results/$1 && \
	$(PYTHON) -m extras.figures $(foreach run,$2,--model $(run) $(call scores,$(run))) --out $(S)/results/$1

results: $(patsubst %,$(S)/%.done,$(RUNS) $(SWEPT) $(UNTRAINED) copy)
	$(PYTHON) stats.py $(call scores,$(LATENT)) --vs $(call scores,$(UNTRAINED)) --out $(S)/results/models
	$(PYTHON) -m extras.figures --model latents $(call scores,$(LATENT)) \
		--model "raw pixels" $(call scores,$(RAW)) --model "normalised pixels" $(call scores,$(NORMALISED)) \
		--model copy $(S)/copy.jsonl --model untrained $(call scores,$(UNTRAINED)) --out $(S)/results/models
	$(PYTHON) -m extras.figures --noise --model latents $(call at_all_levels,$(LATENT)) \
		--model "raw pixels" $(call at_all_levels,$(RAW)) \
		--model "normalised pixels" $(call at_all_levels,$(NORMALISED)) --out $(S)/results
	$(PYTHON) stats.py $(call at,$(LATENT),1.0) --vs $(call at,$(RAW),1.0) --out $(S)/results/raw
	$(PYTHON) stats.py $(call at,$(LATENT),1.0) --vs $(call at,$(NORMALISED),1.0) --out $(S)/results/normalised
	$(call compare,masks,seed0 block causal random)
	$(call compare,sizes,small seed0 large)
	$(call compare,clips,clips300 clips3000 seed0)

$(RUNS:%=$(S)/%.done): $(S)/%.done:
	$(PYTHON) train.py $(FLAGS) --out $(S)/$*
	$(PYTHON) surprise.py --checkpoint $(S)/$* --out $(S)/$*.jsonl > /dev/null
	touch $@

$(S)/levels-%.done: | $(S)/%.done
	for level in $(LEVELS); do $(PYTHON) surprise.py --checkpoint $(S)/$* --noise $$level > /dev/null || exit; done
	touch $@

$(S)/untrained%.done: | $(S)/seed0.done
	$(PYTHON) surprise.py --checkpoint $(S)/seed0 --untrained $* --out $(S)/untrained$*.jsonl > /dev/null
	touch $@

$(S)/copy.done: | $(S)/seed0.done
	$(PYTHON) surprise.py --checkpoint $(S)/seed0 --copy --out $(S)/copy.jsonl > /dev/null
	touch $@
