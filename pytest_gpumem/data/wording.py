"""The words for each code of a note, a hint or a failure.

Each is a template for `str.format`. A failure's has two lines: what happened, and what to do.

    {x:size}     bytes, as "1.50 MiB"
    {x:exact}    the same, and the bytes too
    {x:? (%)}    nothing if x is empty, and otherwise the text with x in place of the %
    {x:summary}  the first line of another note; {x:advice} is its second
"""

_IF_INTENDED = "If that is intended, run with --gpumem-update-baselines"
_RECORD_ONE = "Record one with --gpumem-update-baselines and commit it"
_LEAVE_OUT = "Hold less at once, or leave this point out."
_FEW_CYCLES = "there were too few cycles to tell a leak from a sawtooth, so run five or more"
_ROSE = "{what} rose by {size:exact} from step {first} to step {last}"
_USE = (
    "{figure} on cuda:{device} in {section} is {actual:exact}{is_peak:?, cuBLAS workspaces aside}"
)
_GROWS = "{what} in {section} grows by {amount}"

_MEASURING = {
    "not_measured": "not measured: {reason}",
    "figures_not_measured": "{figures} not measured: {reason}",
    "trace_incomplete": "trace incomplete: {reason}",
    "dipped": "dipped {depth:size} below its start on cuda:{device}: it freed older memory, which "
    "lowers peak and residual but not own_peak",
    "older_garbage": "garbage older than the test was freed, which lowers residual",
    "cycles_wait": "reference cycles on cuda:{device} wait for the garbage collector, whose timing "
    "moves the peak; baselines count them as kept, at {size:size}",
    "freed_after_emptying": "{size:size} on cuda:{device} was freed after the last empty_cache(), "
    "and is still reserved; drop it and call gc.collect() first",
    "graph_alive": "a CUDA graph is alive, so cuBLAS workspaces were not freed, and peak may "
    "lack one",
    "workspaces_assumed": "cuBLAS workspaces were taken to be in the peak: {reason}",
    "workspaces_by_size": "{size:size} was taken for cuBLAS workspaces by its size alone, and "
    "estimates leave it out",
    "compilers_scratch": "peak leaves out {size:size} that a compiler took for tuning, as it does "
    "only while its cache is cold",
    "unwaited_collectives": "residual may include the tensors of NCCL collectives that were never "
    "waited for",
    "pinned_by_timing": "pinned depends on how far a DataLoader's thread or the GPU had got; "
    "baselines leave it out, and max_pinned does not",
    "managed": "{size:size} of unified memory, such as a paged optimizer's state, is in neither "
    "peak nor total",
    "capacity": "capacity {name!r} is {number}",
    "other_kernels": "{engine} had no kernels from {lacking}, and may prefer those where it has "
    "them{ran:?; it ran %}",
    "remapped": "memory on cuda:{device} was mapped or unmapped between two boundaries, so total "
    "and the room may be off; give sleeping and waking a phase each",
    "context_counted": "non_torch on cuda:{device} may include the CUDA context that it opened",
    "quantized": "{quant} takes {bits} bits for each weight{unquantized:?; unquantized: %}",
    "decompressed": "the first forward pass decompressed the model from {before:size} to "
    "{after:size}, so later figures are not those of {quant}",
    "simulator": "{text}",
    "snapshot": "snapshot for https://pytorch.org/memory_viz: {path}",
    "snapshot_not_saved": "the snapshot could not be saved: {reason}",
}

_CHILDREN = {
    "in_child": "{process}: {cause}",
    "summed_peaks": "the peak on cuda:{device} is a sum of separate peaks, which need not coincide",
    "killed": "it ended without warning, so its figures are a lower bound",
    "busy": "it was still at work at a boundary, so its garbage and passing tensors may be counted",
    "sampled": "it was sampled through NVML, so its figures are a lower bound",
    "with_context": "its figures include its CUDA context",
    "unused_context": "it opened a context on cuda:{device} and never used that card; the context "
    "counts as non_torch",
    "barely_used_context": "it opened a context on cuda:{device} and put only {size:size} there; "
    "the context counts as non_torch",
    "child_unseen": "it started a process, whose memory is counted on Linux only",
}

_LIMITS = {
    "above_limit": "{subject} is {actual:exact}, above {check} of {limit:exact} by {excess:size}.\n"
    "{older:?%\n}{remedy}, or raise {check}.",
    "limit_above_capacity": "{check} of {limit:size} is above the card's capacity of "
    "{capacity:size}, so the test would run out of memory first",
    "imbalance": "imbalance in {section} is {ratio}, above max_imbalance of {limit:g}; the peaks "
    "are {peaks}.\nMove work from cuda:{busiest} to cuda:{idlest}, or raise max_imbalance.",
    "too_few_devices": "max_imbalance of {limit:g} needs two devices, and {section} used {used}.\n"
    "Spread the work over several GPUs, or drop max_imbalance.",
    "undershoot": f"{_USE}: the estimate of {{estimate:exact}} undershoots by {{excess:size}}"
    "{times:? (% times the estimate)}, and {allowed:size} is allowed.\n"
    "Profile the worst case that this code serves, or set max_undershoot.",
    "overshoot": f"{_USE}: the estimate of {{estimate:exact}} overshoots by {{excess:size}}, and "
    "{allowed:size} is allowed.\nLower the estimate, or raise max_overshoot.",
    "in_profile": "profile: {cause}",
    "built_once": "its estimate leaves out {size:size} that the profile built once",
    "not_checked": "{check} was not checked in {section}: {reason}",
    "figure_not_checked": "{check} was not checked in {section}: {figure} is not measured"
    "{reason:? (%)}",
    "section_not_checked": "{section} was not checked: {reason}",
    "checked_nothing": "{check} checked nothing: {reason}",
    "never_entered": "phase {name!r} measured nothing.\nWrite `with gpumem.phase({name!r}):`.",
    "strict": "{cause}.\nA strict run fails that{by_ci:?, and runs are strict where CI is set}."
    "{lacks_gpu:? If this job is meant to have no GPU, pass --gpumem-report-only.}",
    "fault": "{text}",
}

_OUT_OF_MEMORY = {
    "ran_out": "out of memory: {asked_for:size} was asked for, after a peak of {peak:size} in the "
    "whole test.\nHold less at once, or use a larger card.",
    "call_ran_out": "out of memory: it needed at least {needed:size}",
    "ran_out_caught": "out of memory, which the code under test caught",
    "failed_allocation": "in {section}, an allocation ran out of memory, and peak leaves it out",
    "not_fully_checked": "{check} was not fully checked in {section}: an allocation ran out of "
    "memory, and peak leaves it out",
    "ran_out_above_limit": "{section} ran out of memory: it needed at least {needed:size}, and its "
    f"{{check}} is {{limit:exact}}.\n{_LEAVE_OUT}",
    "ran_out_in_search": "{section} ran out of memory before it was done, so its {check} does not "
    f"cover it.\n{_LEAVE_OUT}",
    "no_longer_fits": "{section} ran out of memory, and fitted when its baseline was recorded.\n"
    f"{_IF_INTENDED}.",
    "skipped_for_room": "it ran out of memory and did not finish, and fitted when its baseline was "
    "recorded.\nFind the request that no longer fits.",
    "caught_running_out": "an allocation in {section} ran out of memory and the error was caught; "
    "all fitted when its baseline was recorded.\nFind the request that no longer fits. "
    f"{_IF_INTENDED}.",
    "fell_by_running_out": "{subject} fell to {actual:size} from {baseline:size}, but an "
    "allocation ran out of memory and the error was caught.\nFind the request that no longer fits.",
}

_BASELINES = {
    "rose": "{subject} rose by {excess:size}{percentage}: it is {actual:exact}, its baseline is "
    "{baseline:exact} and the tolerance is {allowed:size}{corrected_for:?, corrected for %}.\n"
    f"{{remedy:?%. }}{_IF_INTENDED} and commit the change.",
    "held_to_other_card": "{cause:summary}\nIt is held to the baselines of {card}. If that is "
    "intended, record it on that card and commit the change.",
    "by_rank": "The busiest card is compared with the busiest, and so on down: {now}, against "
    "{then}.",
    "lost_figures": "{section} has a baseline for {figures}, which could not be measured: "
    f"{{reason}}.\n{_IF_INTENDED}.",
    "escaped": "it has a baseline, and was {cause}.\nMend that, or pass baseline=False.",
    "leaves_more": "{who} leaves {excess:size} more than its baseline, and the tolerance is "
    f"{{allowed:size}}: {{blocks}}.\n{_IF_INTENDED} and commit the change.",
    "left_twice": "{who} leaves {blocks}, as its baseline does, but {first} has left the same and "
    "its baseline does not.\nIf they do not share it, that test leaks.",
    "no_longer_releases": "{section} no longer lets go of {blocks}.\n"
    f"{_IF_INTENDED} and commit the change.",
    "capacity_fell": "capacity {name!r} in {section} fell: {moved}, and {allowed}% is allowed.\n"
    f"{_IF_INTENDED} and commit the change.",
    "tokens_cost_more": "Each token takes {now:size} of cache, up from {then:size}; check the "
    "cache's dtype, and with sliding windows the longest request allowed.",
    "cache_was_given_less": "The cache has {now:size}, down from {then:size}, and nothing else "
    "grew; check the server's share of the card, and what else is on it.",
    "lost_capacity": "{section} no longer gives capacity {name!r}, whose baseline is {baseline}.\n"
    "If it was renamed, or if that is intended, run with --gpumem-update-baselines and commit "
    "the change.",
    "capacity_not_recorded": "capacity {name!r} in {section} is not yet in its baseline",
    "capacity_corrected": "capacity {name!r} is compared as {number}, since other processes held "
    "another share of the card than in its baseline",
    "capacity_improved": "capacity {name!r} has improved: {moved}; record the gain with "
    "--gpumem-update-baselines",
    "gives_back_less": "{section} gives back {actual:size} where its baseline gives back "
    "{baseline:size}, so {excess:size} more stays on the card.\n"
    f"Find what it no longer frees, unmaps or empties from torch's cache. {_IF_INTENDED}.",
    "lost_quantization": "{section} loaded {now}, and its baseline has {bits} bits for each "
    f"weight.\nCheck its quantization. {_IF_INTENDED}.",
    "used_no_gpu": "{section} used {actual:size} of GPU memory, and its baseline peak is "
    "{baseline:size}.\n"
    f"Check whether the work fell back to the CPU. {_IF_INTENDED}.",
    "no_baseline": "no baseline for {what} in {file}{other_count:?; %}.\n"
    f"{_RECORD_ONE}, or pass baseline=False.",
    "no_baseline_for_leftovers": "no baseline for what {who} leaves in {file}.\n"
    f"{_RECORD_ONE}, or free that memory.",
    "damaged_baseline": "{problem}\nMend the file, or restore it from version control.",
    "unrecorded": "{cause}.\nRecord it with --gpumem-update-baselines and commit the change.",
    "incomplete": "{section:?in %, }{cause}.\n--gpumem-complete fails that.",
    "improved": "{figure} has improved from {baseline:size} to {actual:size}; record the gain with "
    "--gpumem-update-baselines",
    "older_rules": "its baseline does not yet gate reserved, non_torch, collected, managed or "
    "teardowns by default; record it again",
    "not_yet_recorded": "{figure} in {section} is in also_gate, and not yet in its baseline",
    "did_not_run": "{section} has a baseline and did not run",
    "unused_baseline": "the whole test has an unused baseline",
    "other_count": "it used {used}, and its baseline is for {recorded}",
    "environment_changed": "since its baseline, {changes}",
    "left_behind": "{who} left {blocks}",
    "built_for_another": "built {blocks}, which another's baseline accounts for",
    "not_compared": "{subject} was not compared: it built state that another's baseline "
    "accounts for",
    "unmodelled": "{figures} not compared with {card}: {reason}",
    "renamed": "likely renamed: {old} -> {new}: {figures}",
    "perhaps_renamed": "perhaps renamed: {old} -> {new}: {figures}",
    "renamed_and_grew": "GREW, {rename}",
    "examples_drawn": "Hypothesis draws other examples in each run, so the figures cannot be "
    "steady; add @settings(derandomize=True), or use baseline=False with max_peak",
    "cudnn_benchmark": "torch.backends.cudnn.benchmark is on, so a convolution's peak depends on "
    "what ran before and on the card's free memory; turn it off in this test",
}

_LEAKS = {
    "leak": f"{_GROWS}.\n{{remedy}}",
    "growth_not_gated": f"{_GROWS}{{line:?, at %}}; also_gate=[{{figure!r}}] fails that",
    "bounded": "{size:size} is kept between calls, and is bounded",
    "freed_in_between": "{what} grows by {amount}; that is no leak, since all of it is freed in "
    "between, as with inputs sorted by length",
    "within_allowance": "{what} grows by {amount}; that is within gpumem_non_torch_allowance and "
    "may be kernels loading, so run more steps to tell",
    "lows_rise": f"{_ROSE}, and each fall leaves more than the one before; {_FEW_CYCLES}",
    "still_rising": f"{_ROSE}, and was rising at the end; {_FEW_CYCLES}",
    "rose_and_stopped": f"{_ROSE}, and then stopped; if an epoch's end stopped it, it grows with "
    "the data set",
    "too_few_steps": "assert_steady saw too few steps in {section} to tell: {steps}, where it "
    "needs {warmup} to warm up and {more} more.\n{remedy}",
    "watched_nothing": "assert_steady watched nothing.\n"
    "Write `with gpumem.assert_steady():` around the loop.",
}

_SWEEPS = {
    "point_kept_memory": "changed what is held by {size:size}; later points count from there",
    "trial_kept_memory": "it kept memory, which counts for the points that run beside it",
    "beside_kept_memory": "{section} needs {needed:size} on cuda:{device}, with {kept:size} that "
    "earlier points have kept, and its {check} is {limit:exact}.\nFind the buffer or cache that "
    "grows with the arguments. Allocate it once at its full size, or bound it.",
    "fixtures_have_grown": "earlier tests have grown fixture {names} by {size:size}, which would "
    "hide that cost from the search.\nThe test runs again, with that fixture set up afresh.",
    "misses_in_sweep": "the estimate misses at {misses} of {points} points; at the worst, "
    "{cause:summary}\n{cause:advice}",
    "not_below": "{axis}={lower} is not below {ratio:?% times }{axis}={higher}{where:? at %}: "
    "{lower_peak} against {higher_peak}.\nFind what {lower} adds at this shape. cuBLAS's "
    "workspaces are in neither peak.",
    "grows_too_fast": "{problem}{where} ({peaks}).\nLook for a tensor that has that axis twice, "
    "such as attention scores. If padding or a fixed temporary sets the peak at these sizes, add "
    "larger ones.",
    "growth_excused": "growth along {axis}{where} is within max_order only given {excuse}"
    "{is_undecided:?; sweep a larger size to be sure}",
    "found_by_search": "{cause:summary}{worst:? The worst point has %.}\n{cause:advice}",
    "at_some_points": "at {count} of {points} points, such as this: {cause}",
    "no_breach": "{search} found no breach at {points} points; the nearest, with {use}, is {call}",
    "largest_crashed": "largest cannot be trusted: {crash} in the call with n={n}.\n"
    "Lower `high`, or mend what ended it.",
    "largest_kept_memory": "largest cannot be trusted: the call with n={n} changed what is held by "
    "{size:size}, so each peak depends on the calls before it.\n"
    "Have the function drop what it builds for one size.",
    "nothing_fits": "nothing fits {budget}: even n={n} {outcome}.\n"
    "Lower `low`{has_budget:?, or raise the budget}.",
    "left_out_of_budget": "largest's budget leaves out {size:size} that other tests and their "
    "fixtures hold",
}

_HINTS = {
    "awaits_backward": "tensors are saved for a backward pass that never came; detach what is "
    "kept, or run under torch.inference_mode(), which each thread must enter for itself",
    "was_in_cycles": "{size:size} was freed only by the garbage collector: a reference cycle "
    "holds it",
    "is_in_cycles": "{size:size} can be freed only by the garbage collector: a reference cycle "
    "holds it",
    "fragmentation": "the allocator reserved {size:size} more than was ever requested at once: "
    "fragmentation{cure}",
    "was_lent": "{size:size} had been sent to another process, and stays allocated until "
    "torch.cuda.ipc_collect() is called",
    "garbage_in_child": "{size:size} of that is garbage in a child process, which only the "
    "plugin's collection freed; break the reference cycle, or call gc.collect() there",
    "starved": "{size:size} of the card was still taken by what {culprit} left behind",
    "held_to_old_name": "it has no baseline, so it is held to that of {old}, which is gone"
    "{is_guess:? and may be its old name}",
    "held_to_other_count": "it used {used}, so it is held to its baseline for {recorded}",
    "held_to_old_fixtures": "it has no baseline, so the new fixtures together are held to those "
    "that are gone: {old}",
    "held_to_no_use": "{section} took no GPU memory when this test was recorded",
    "recorded_elsewhere": "since the baseline was recorded, {changes}",
    "in_no_baseline": "no baseline has {blocks}",
    "built_first": "it was the first to need {blocks}; if building that explains the rise, record "
    "this test alone too, or build it in a session fixture",
    "found_built": "it found {size:size} already built that its baseline builds, and is held to "
    "the rest",
}

GAINS = frozenset({"improved", "capacity_improved"})
RAN_OUT = frozenset(_OUT_OF_MEMORY)
WORDING = _MEASURING | _CHILDREN | _LIMITS | _OUT_OF_MEMORY | _BASELINES | _LEAKS | _SWEEPS | _HINTS
