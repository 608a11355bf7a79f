"""The recorder's callbacks, in the real trainers. Each run is stopped and resumed."""

from pathlib import Path

import pytest
import torch
from helpers import averaged, python
from recording import error, power
from test_frameworks import batches, network, snapshot
from test_frameworks import error as loss

import emacli


def check(folder, history, name, steps):
    assert sorted(history) == list(range(1, steps + 1))
    report = emacli.average(folder, found := {}, gamma=2)
    assert not report.warnings and report.inputs[-1].step == steps and found.keys() == history[steps].keys()
    assert not report.inputs[-1].path.endswith(".interval.safetensors"), "the newest weights are missing"
    assert error(found[name], torch.stack([history[step][name] for step in sorted(history)]), power(2)) < 0.03
    assert list(Path(folder, "set-aside").iterdir())


def test_no_trainer_is_imported_until_its_callback_is():
    code = "import sys, emacli, emacli.callbacks; emacli.Recorder; print(*sys.modules)"
    assert {"transformers", "lightning", "mmengine"}.isdisjoint(python(code).stdout.split())


@pytest.mark.frameworks
def test_transformers():
    transformers = pytest.importorskip("transformers")
    from emacli.callbacks.transformers import RecorderCallback

    history, config = {}, transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, n_positions=8)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (32, 8))]

    class Witness(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            history[state.global_step] = snapshot(model)

    every = {"save_steps": 16, "eval_steps": 16, "eval_strategy": "steps", "gradient_accumulation_steps": 2}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    arguments = transformers.TrainingArguments("run", max_steps=60, use_cpu=True, learning_rate=0.01, **every, **best)
    for checkpoint in (None, "run/checkpoint-32"):
        model, callbacks = transformers.GPT2LMHeadModel(config), [Witness(), RecorderCallback(save_every=8)]
        model.generation_config.eos_token_id = [1, 7]
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=callbacks)
        trainer.train(resume_from_checkpoint=checkpoint)
    check("run/snapshots", history, "transformer.wte.weight", 60)
    emacli.average("run/snapshots", "merged", gamma=2)
    loaded = transformers.AutoModelForCausalLM.from_pretrained("merged")
    assert loaded.generation_config.eos_token_id == [1, 7] and loaded.config.architectures == ["GPT2LMHeadModel"]
    assert loaded.lm_head.weight.equal(averaged("run/snapshots", gamma=2)["lm_head.weight"])
    assert [own.step for own in emacli.average("run", {}).inputs] == [16, 32, 48, 60]


@pytest.mark.frameworks
@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_lightning(package):
    lightning, history = pytest.importorskip(package), {}
    from emacli.callbacks.lightning import RecorderCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch, _):
            return loss(self.net, batch)

        def optimizer_step(self, *arguments, **options):
            super().optimizer_step(*arguments, **options)
            if not self.trainer.fast_dev_run:
                history[self.global_step + 1] = snapshot(self)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    for checkpoint in (None, "run/step=32.ckpt"):
        saver = lightning.pytorch if package == "lightning" else lightning
        callbacks = [saver.callbacks.ModelCheckpoint("run", "{step}", save_top_k=-1), RecorderCallback(save_every=8)]
        trainer = lightning.Trainer(max_steps=60, accumulate_grad_batches=2, callbacks=callbacks, **quiet)
        trainer.fit(Module(), batches(), ckpt_path=checkpoint)
    lightning.Trainer(
        fast_dev_run=True, callbacks=[RecorderCallback("lightning_logs/version_0/snapshots")], **quiet
    ).fit(Module(), batches())
    check("lightning_logs/version_0/snapshots", history, "net.0.weight", 60)


@pytest.mark.frameworks
def test_mmengine(monkeypatch):
    pytest.importorskip("mmengine")
    from mmengine.hooks import Hook
    from mmengine.model import BaseModel
    from mmengine.runner import Runner
    from mmengine.utils import import_modules_from_strings

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    import_modules_from_strings("emacli.callbacks.mmengine")
    history = {}

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, batch, mode):
            return {"loss": loss(self.net, batch)}

    class Witness(Hook):
        def after_train_iter(self, runner, **_):
            history[runner.iter + 1] = snapshot(runner.model)

    for checkpoint in (None, "run/iter_32.pth"):
        Runner(
            Model(),
            "run",
            train_dataloader=torch.utils.data.DataLoader(
                batches().dataset, 8, collate_fn=lambda own: [torch.stack(own)]
            ),
            train_cfg={"by_epoch": False, "max_iters": 60},
            optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.05}},
            default_hooks={"checkpoint": {"type": "CheckpointHook", "by_epoch": False, "interval": 16}},
            custom_hooks=[Witness(), {"type": "RecorderHook", "save_every": 8}],
            load_from=checkpoint,
            resume=bool(checkpoint),
            log_level="ERROR",
        ).train()
    check("run/snapshots", history, "net.0.weight", 60)
