# The paper's experiments at toy scale, by the ordinary commands. `make study` runs this file, and
# gives it PYTHON, the folder S, and the commands TRAIN and SURPRISE.
#
# No stamp marks a job as done, since a stamp would outlive an edit to the code. Every command runs
# each time, and itself resumes, finds its results still good, or refuses.

SEEDS := 5
NETWORKS := 20  # untrained ones
LEVELS := 0.0 1.0 1.5  # of noise, besides the default
numbered = $(addprefix $1,$(shell seq 0 $$(($2 - 1))))
LATENT := $(call numbered,seed,$(SEEDS))
RAW := $(call numbered,raw,$(SEEDS))
NORMALISED := $(call numbered,normalised,$(SEEDS))
UNTRAINED := $(call numbered,untrained,$(NETWORKS))
ABLATIONS := block causal random small large clips300 clips3000

# Every run differs from seed0 by these flags alone.
TRAINED := $(LATENT) $(ABLATIONS) $(RAW) $(NORMALISED)
$(LATENT): FLAGS = --seed $(@:seed%=%)
$(RAW): FLAGS = --target raw-pixels --seed $(@:raw%=%)
$(NORMALISED): FLAGS = --target pixels --seed $(@:normalised%=%)
clips300 clips3000: FLAGS = --clips $(@:clips%=%)
block causal random: FLAGS = --mask $@
small large: FLAGS = --size toy-$@
SWEPT := $(addprefix levels-,$(LATENT) $(RAW) $(NORMALISED))
JOBS := $(TRAINED) $(SWEPT) $(UNTRAINED) copy
.PHONY: results $(JOBS)

scores = $(1:%=$(S)/%.jsonl)
at = $(1:%=$(S)/%/toy-noise$2.jsonl)
at_all_levels = $(call scores,$1) $(foreach level,$(LEVELS),$(call at,$1,$(level)))
# $(call compare,FOLDER,RUNS): the table and the figures of some runs, each under its own name
compare = $(PYTHON) stats.py $(call scores,$2) --out $(S)/results/$1 && \
	$(PYTHON) -m extras.figures $(foreach run,$2,--model $(run) $(call scores,$(run))) --out $(S)/results/$1

results: $(JOBS)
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

$(TRAINED):
	$(TRAIN) $(FLAGS) --out $(S)/$@
	$(SURPRISE) --checkpoint $(S)/$@ --out $(S)/$@.jsonl

$(SWEPT): levels-%: %
	for level in $(LEVELS); do \
		$(SURPRISE) --checkpoint $(S)/$* --noise $$level --out $(call at,$*,$$level) || exit; done

$(UNTRAINED): untrained%: seed0
	$(SURPRISE) --checkpoint $(S)/seed0 --untrained $* --out $(S)/$@.jsonl

copy: seed0
	$(SURPRISE) --checkpoint $(S)/seed0 --copy --out $(S)/copy.jsonl
