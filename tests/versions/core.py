"""The tests that `make test-versions` runs: those that lean most on other packages, and few enough to be quick."""

_BY_FILE = {
    # No names: the whole file.
    "training/base/test_torch_private.py": (),
    "training/base/test_validation.py": (),
    "training/state/test_serialization.py": (),
    "training/state/test_exact_state.py": (),
    "training/data/test_inline_tensors.py": (),
    "training/data/test_loading.py": (),
    "training/reduction/test_gradients.py": (),
    "training/reduction/test_bitwise.py": (
        "dropout_and_batch_norm_give_the_same_bytes_at_any_size",
        "running_statistics_are_those_of_a_plain_loop_that_accumulates",
        "a_gradient_of_many_megabytes_too",
    ),
    "training/optim/test_schedules.py": ("the_optimizer_itself_has_the_right_rate_after_a_resume",),
    "training/optim/test_adaptive_batch.py": ("a_scripts_own_scheduler_runs_on_progress_through_a_stop",),
    "training/loop/test_evaluation.py": ("evaluation_scores_each_sample_once_across_workers",),
    "training/loop/test_exits.py": (
        "a_break_saves_the_model_at_once_and_a_clean_exit_completes_the_run",
        "an_exception_is_no_break",
    ),
    "training/elastic/test_resizing.py": (
        "resizing_changes_nothing_and_restarts_nobody",
        "an_awkward_model_with_extra_state_through_resizes_and_a_pause",
        "a_compiled_model_does_not_compile_again_at_a_resize",
    ),
    "training/elastic/test_faults.py": (
        "the_others_go_on_in_place_when_a_worker_is_killed",
        "a_frozen_worker_is_replaced",
        "a_kill_during_a_state_transfer",
    ),
    "training/elastic/test_preloading.py": ("only_what_the_body_changes_is_sent_in_the_pause",),
    "training/sharding/test_optimizer.py": ("resizes_in_place_give_the_bytes_of_an_unsharded_run",),
    "training/sharding/test_full.py": (),
    "training/storage/test_checkpoints.py": (
        "checkpoints_are_whole_pruned_and_safe_to_load",
        "a_kill_while_saving_resumes_from_the_checkpoint_before",
        "a_damaged_checkpoint_is_passed_over_and_kept",
    ),
    "training/checks/test_replicas_agree.py": (
        "any_flipped_bit_changes_a_checksum",
        "flipped_bits_are_named_and_leave_an_undisturbed_runs_bytes",
    ),
    "training/checks/test_probes.py": (
        "a_joiner_that_differs_is_turned_away_and_the_job_trains_on",
        "the_checks_leave_no_trace",
    ),
    "training/checks/test_hangs.py": ("a_worker_that_is_stuck_shows_where_and_is_replaced",),
    "training/checks/test_non_finite.py": ("a_passing_nan_costs_one_more_try",),
    "relaunch/test_relaunch.py": ("a_killed_and_a_frozen_peer_cost_no_step_and_no_retry_but_a_bug_fails_the_job",),
    "local/test_run.py": ("a_terminal_gets_a_live_bar_and_a_pipe_gets_plain_lines",),
    "integrations/test_loops.py": (),
    "integrations/test_hooks.py": (),
    "integrations/test_trl.py": (),
    "integrations/test_settings.py": (),
    "integrations/test_deepspeed_and_diffusers.py": (),
}
CORE_TESTS = [
    f"tests/{file}{suffix}" for file, names in _BY_FILE.items() for suffix in [f"::test_{one}" for one in names] or [""]
]
