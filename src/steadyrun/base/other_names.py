"""What transformers, TRL, peft, Lightning and Accelerate call the settings that we have too."""

from collections.abc import Collection

from steadyrun.errors import nearest

_THEIRS = {
    "run": "output_dir default_root_dir",
    "model": "model_name_or_path model_name",
    "tokenizer": "tokenizer_name",
    "steps": "max_steps",
    "epochs": "num_train_epochs max_epochs num_epochs",
    "batch_size": "gradient_accumulation_steps accumulate_grad_batches",
    "micro_batch_size": "per_device_train_batch_size",
    "loader_workers": "dataloader_num_workers num_workers",
    "lr": "learning_rate",
    "schedule": "lr_scheduler_type",
    "warmup": "warmup_steps warmup_ratio",
    "optimizer": "optim",
    "clip": "max_grad_norm gradient_clip_val",
    "precision": "bf16 fp16 mixed_precision",
    "device": "use_cpu accelerator",
    "recompute": "gradient_checkpointing",
    "compile": "torch_compile",
    "val": "eval_dataset validation_file val_dataloaders",
    "eval_every": "eval_steps eval_strategy evaluation_strategy val_check_interval",
    "eval_examples": "max_eval_samples",
    "save_every": "save_steps save_strategy",
    "keep": "save_total_limit",
    "best": "metric_for_best_model load_best_model_at_end greater_is_better monitor",
    "patience": "early_stopping_patience",
    "log_every": "logging_steps logging_strategy log_every_n_steps",
    "track": "report_to logger",
    "context": "max_length max_seq_length block_size",
    "max_tokens": "max_length max_seq_length",
    "text_column": "dataset_text_field",
    "lora": "lora_r use_peft",
    "lora_targets": "lora_target_modules target_modules",
    "dropout": "lora_dropout",
    "base_dtype": "load_in_4bit",
    "nproc": "num_processes nproc_per_node devices",
    "parallel": "strategy fsdp",
    "tokens": "max_new_tokens max_tokens max_length",
    "samples": "num_return_sequences",
    "temperature": "do_sample",
}
# Where the same value would mean something else.
_CAUTIONS = {
    "batch_size": ", which counts all the examples of a step",
    "warmup": ", in steps",
    "lora": ", with the rank",
    "base_dtype": ", with the value nf4",
    "temperature": ", with 0 for the likeliest token",
}
_RESUMING = ("resume_from_checkpoint", "ckpt_path", "resume")


def hint(name: str, ours: Collection[str], *, as_flag: bool = False) -> str:
    """A sentence for someone who gave the unknown setting `name`, or "" if none would help."""

    def spelled(setting: str) -> str:
        return "--" + setting.replace("_", "-") if as_flag else repr(setting)

    name = name.lstrip("-").replace("-", "_").removeprefix("trainer.")
    if name in _RESUMING and "steps" in ours:
        return "Leave it out: a run goes on by itself from the newest checkpoint in its folder."
    for setting, theirs in _THEIRS.items():
        if setting in ours and name in theirs.split():
            return f"Here that is {spelled(setting)}{_CAUTIONS.get(setting, '')}."
    near = nearest(name, ours)
    return f"Did you mean {spelled(near)}?" if near else ""
