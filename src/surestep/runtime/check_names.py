"""The name of each finding, by which it is silenced. The command needs them before it may import torch."""

_BY_THE_CHECKS = """
    untrained_parameter replaced_layer no_gradient never_a_gradient untied_weights stuck_weights eval_mode train_mode
    broadcast detached_term loss_input shifted_labels stale_batch risen_loss zero_lr negative_lr lr_spike lr_cycle
    plateau scheduler_twice optimizer_twice many_skips batch_written
"""
_BY_THE_STEP = """
    loss_form unsplit_list repeated_write foreign_gradient cleared_gradient unseen_forward no_log no_ddp same_batch
    replica_drift compile
"""
_BY_WATCH = "non_finite stale_gradient never_stepped new_optimizer misplaced_clip"

NAMES = (*_BY_THE_CHECKS.split(), *_BY_THE_STEP.split(), *_BY_WATCH.split())
