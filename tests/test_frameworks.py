"""Trains with the real frameworks, and lets their own loaders judge what emacli writes."""

from argparse import Namespace
from pathlib import Path

import pytest
import torch
from helpers import assert_close, assert_same_bits, averaged, extracted, save, weighted
from torch import nn
from torch.utils.data import DataLoader

import emacli

pytestmark = pytest.mark.frameworks
GPT2 = "distilbert/distilgpt2"
SAVED = (2, 4, 6)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))


def batches():
    return DataLoader(torch.randn(64, 4), batch_size=8)


def error(net, batch):
    return (net(batch) - batch.sum(1, keepdim=True)).square().mean()


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def mean(states):
    """The float64 mean, with the newest state's integers."""
    integers = {name: tensor for name, tensor in states[-1].items() if not tensor.is_floating_point()}
    return weighted(states, [1 / len(states)] * len(states)) | integers


def check_extract_and_average(name, raw, ema):
    """Checks a run against the weights seen while it trained, writes bundle.pt, and returns the expected average."""
    for step in SAVED:
        assert not torch.equal(raw[step]["net.0.weight"], ema[step]["net.0.weight"])
        assert_same_bits(extracted(name.format(step)), ema[step])
    expected = mean([raw[step] for step in SAVED])
    assert_close(averaged("run"), expected)
    assert_close(averaged("run", source="ema"), mean([ema[step] for step in SAVED]))
    emacli.average("run", "bundle.pt", bundle=True)
    return expected


@pytest.mark.parametrize("update_buffers", [False, True])
def test_mmengine(update_buffers, monkeypatch):
    pytest.importorskip("mmengine")
    from mmengine.hooks import EMAHook, Hook
    from mmengine.model import BaseModel
    from mmengine.runner import Runner, load_checkpoint

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # mmengine cannot read its own files otherwise

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, batch, mode):
            return {"loss": error(self.net, batch)}

    def train(folder, steps, **settings):
        raw, ema, hook = {}, {}, EMAHook(momentum=0.1, update_buffers=update_buffers, strict_load=True)

        class Record(Hook):
            priority = "LOWEST"

            def before_train_iter(self, runner, **_):
                raw[runner.iter], ema[runner.iter] = snapshot(runner.model), snapshot(hook.ema_model.module)

            after_train = before_train_iter

        Runner(
            Model(),
            folder,
            train_dataloader=DataLoader(batches().dataset, batch_size=8, collate_fn=lambda rows: [torch.stack(rows)]),
            train_cfg={"by_epoch": False, "max_iters": steps},
            optim_wrapper={"optimizer": {"type": "Adam", "lr": 0.05}},
            default_hooks={"checkpoint": {"type": "CheckpointHook", "by_epoch": False, "interval": 2}},
            custom_hooks=[hook, Record()],
            log_level="ERROR",
            **settings,
        ).train()
        return raw, ema

    raw, ema = train("run", 6)
    expected = check_extract_and_average("run/iter_{}.pth", raw, ema)

    model = Model()
    load_checkpoint(model, "bundle.pt", strict=True)
    assert_close(model.state_dict(), expected)

    resumed_raw, resumed_ema = train("resumed", 8, load_from="bundle.pt", resume=True)
    assert list(resumed_raw) == [6, 7, 8]
    assert_same_bits(resumed_raw[6], raw[6])
    assert_close(resumed_ema[6], expected)


@pytest.mark.parametrize("use_buffers", [False, True])
def test_lightning(use_buffers):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch):
            return error(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.05)

    def train(folder, steps, **settings):
        raw, ema, averaging = {}, {}, EMAWeightAveraging(decay=0.9, use_buffers=use_buffers)

        class Record(lightning.Callback):
            def on_train_start(self, trainer, model, *_):
                step = trainer.global_step
                raw[step], ema[step] = snapshot(model), snapshot(averaging._average_model.module)

            on_train_batch_end = on_train_start

        saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1, save_last=True)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_steps=steps, callbacks=[averaging, Record(), saving], **quiet
        )
        trainer.fit(Model(), batches(), **settings)
        return raw, ema

    raw, ema = train("run", 6)
    expected = check_extract_and_average("run/step={}.ckpt", raw, ema)

    assert_close(Model.load_from_checkpoint("bundle.pt", map_location="cpu").state_dict(), expected)

    resumed_raw, resumed_ema = train("resumed", 8, ckpt_path="bundle.pt")
    assert list(resumed_raw) == [6, 7, 8]
    assert_same_bits(resumed_raw[6], raw[6])
    assert_close(resumed_ema[6], expected)


@pytest.mark.parametrize("ema_class", ["ModelEma", "ModelEmaV2", "ModelEmaV3"])
def test_timm(ema_class):
    timm = pytest.importorskip("timm")
    model = nn.ModuleDict({"net": network()})
    optimizer, average = torch.optim.Adam(model.parameters(), lr=0.05), getattr(timm.utils, ema_class)(model, decay=0.9)
    Path("run").mkdir()
    arguments = Namespace(model="toy", model_ema_decay=0.9)
    saver = timm.utils.CheckpointSaver(model, optimizer, arguments, average, checkpoint_dir="run", max_history=3)
    raw, ema = {}, {}
    for epoch, accuracy in enumerate([10, 20, 70, 30, 90, 40, 80]):  # the saver keeps the best three, SAVED
        for batch in batches():
            optimizer.zero_grad()
            error(model.net, batch).backward()
            optimizer.step()
            average.update(model)
        saver.save_checkpoint(epoch, metric=accuracy)
        raw[epoch], ema[epoch] = snapshot(model), snapshot(timm.utils.unwrap_model(average))
    assert Path("run/last.pth.tar").exists() and Path("run/model_best.pth.tar").exists()

    expected = check_extract_and_average("run/checkpoint-{}.pth.tar", raw, ema)
    assert_close(averaged("run", best=2, metric="metric", maximize=True), mean([raw[4], raw[6]]))

    timm.models.load_checkpoint(model, "bundle.pt", use_ema=True)
    assert_close(model.state_dict(), expected)
    assert timm.models.resume_checkpoint(model, "bundle.pt", optimizer) == 7
    assert_same_bits(snapshot(model), raw[6])


def fine_tune(transformers, model):
    """Three Trainer steps, each saved in run/. Returns the mean of the trainable parameters."""
    states = []

    class Record(transformers.TrainerCallback):
        def on_save(self, *_, **__):
            states.append({name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad})

    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, pad_token="<|endoftext|>")
    ids = tokenizer("The average of a few checkpoints is often better than the last.").input_ids
    arguments = transformers.TrainingArguments(
        "run", max_steps=3, save_steps=1, learning_rate=1e-2, optim="sgd", use_cpu=True, report_to="none"
    )
    data = [{"input_ids": ids, "labels": ids}]
    transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer, callbacks=[Record()]).train()
    expected = mean(states)
    with pytest.raises(AssertionError):  # the steps are large enough to tell the mean from the newest checkpoint
        assert_close(states[-1], expected)
    return expected


def test_transformers_trainer(cli):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    expected = fine_tune(transformers, transformers.AutoModelForCausalLM.from_pretrained(GPT2))
    tokens = transformers.AutoTokenizer.from_pretrained(GPT2)("Hello there").input_ids

    # The sharded output replaces the whole one, whose model.safetensors would win over the index if it were left.
    for flags in ([], ["--max-shard-size", "50MB", "--force"]):
        outcome = cli("average", "run", "-o", "merged", *flags)
        assert outcome.code == 0, outcome.err
        assert Path("merged/model.safetensors").exists() == (not flags)
        assert Path("merged/model.safetensors.index.json").exists() == bool(flags)
        model, info = transformers.AutoModelForCausalLM.from_pretrained("merged", output_loading_info=True)
        assert not any(info.values()), info
        assert model.lm_head.weight is model.transformer.wte.weight
        assert_close(dict(model.named_parameters()), expected)
        assert transformers.AutoTokenizer.from_pretrained("merged")("Hello there").input_ids == tokens


def test_transformers_trainer_resumes_from_a_bundle():
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    expected = fine_tune(transformers, transformers.AutoModelForCausalLM.from_pretrained(GPT2))
    emacli.average("run", "bundle", bundle=True)
    model, seen = transformers.AutoModelForCausalLM.from_pretrained(GPT2), {}

    class Record(transformers.TrainerCallback):
        def on_step_begin(self, _, state, *__, **___):
            seen[state.global_step] = {name: p.detach().clone() for name, p in model.named_parameters()}

    arguments = transformers.TrainingArguments("resumed", max_steps=4, optim="sgd", use_cpu=True, report_to="none")
    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Record()]).train("bundle")
    assert list(seen) == [3]
    assert_close(seen[3], expected)


def test_peft_adapter(cli):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    base = transformers.AutoModelForCausalLM.from_pretrained
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, fan_in_fan_out=True, init_lora_weights=False)
    expected = fine_tune(transformers, peft.get_peft_model(base(GPT2), lora))

    outcome = cli("average", "run", "-o", "merged")
    assert outcome.code == 0, outcome.err
    model = peft.PeftModel.from_pretrained(base(GPT2), "merged")
    assert_close({name: p for name, p in model.named_parameters() if "lora_" in name}, expected)


@pytest.fixture
def diffusion_run():
    """Trains a UNet, saving it both as a pipeline and as the diffusers examples do. Returns its raw and EMA states."""
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(8, block_out_channels=[8, 8], layers_per_block=1, norm_num_groups=4, **blocks)
    scheduler, optimizer = diffusers.DDPMScheduler(10), torch.optim.Adam(unet.parameters(), lr=0.01)
    average = diffusers.EMAModel(unet.parameters(), decay=0.9, model_cls=type(unet), model_config=unet.config)
    raw, ema = [], []
    for step in range(1, SAVED[-1] + 1):
        noise, times = torch.randn(2, 3, 8, 8), torch.randint(10, (2,))
        optimizer.zero_grad()
        noisy = scheduler.add_noise(torch.zeros_like(noise), noise, times)
        nn.functional.mse_loss(unet(noisy, times).sample, noise).backward()
        optimizer.step()
        average.step(unet.parameters())
        if step in SAVED:
            diffusers.DDPMPipeline(unet, scheduler).save_pretrained(f"pipelines/checkpoint-{step}")
            unet.save_pretrained(f"run/checkpoint-{step}/unet")
            average.save_pretrained(f"run/checkpoint-{step}/unet_ema")
            raw.append(snapshot(unet))
            shadows = zip(unet.named_parameters(), average.shadow_params, strict=True)
            ema.append({name: shadow.clone() for (name, _), shadow in shadows})
    return diffusers, raw, ema


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "20KB"}])
def test_diffusers_pipeline(diffusion_run, options):
    diffusers, raw, _ = diffusion_run
    emacli.average("pipelines", "merged", **options)
    assert (len(list(Path("merged/unet").glob("*.safetensors"))) > 1) == bool(options)
    pipeline = diffusers.DiffusionPipeline.from_pretrained("merged")
    assert_close(pipeline.unet.state_dict(), mean(raw))
    assert pipeline(num_inference_steps=2, output_type="np").images.shape == (1, 8, 8, 3)


def test_diffusers_unet_beside_its_ema(diffusion_run):
    diffusers, raw, ema = diffusion_run

    def loaded(folder):
        unet, info = diffusers.UNet2DModel.from_pretrained(folder, output_loading_info=True)
        assert not any(info.values()), info
        return unet.state_dict()

    emacli.extract_ema("run/checkpoint-6", "ema")
    assert_same_bits(loaded("ema"), ema[-1])
    emacli.average("run", "merged")
    assert_close(loaded("merged"), mean(raw))


def check_schedule(model, update, shadow, warmup):
    """Step `t` has the `t`-th unit vector as its weights, so the online EMA holds its own coefficients."""
    online, steps = [], model.in_features
    for step, weight in enumerate(torch.eye(steps), 1):
        model.weight.data.copy_(weight)
        update()
        save(f"run/step_{step}.safetensors", snapshot(model))
        online.append(shadow.detach().clone())
    for step in range(steps - 29, steps + 1):  # from before the ramp to after it reaches the cap
        found = averaged("run", decay=0.75, warmup=warmup, no_debias=True, to_step=step, per="step")
        assert_close(found, {"weight": online[step - 1]})


@pytest.mark.parametrize(
    ("warmup", "settings"),
    [("diffusers", {}), ("diffusers:after=6", {"update_after_step": 5}), ("timm", {"use_ema_warmup": True})],
)
def test_diffusers_warmup(warmup, settings):
    model = nn.Linear(30 + settings.get("update_after_step", 0), 1, bias=False)
    ema = pytest.importorskip("diffusers").EMAModel(model.parameters(), decay=0.75, **settings)
    check_schedule(model, lambda: ema.step(model.parameters()), ema.shadow_params[0], warmup)


@pytest.mark.parametrize(("warmup", "late"), [("ema-pytorch:every=1", 100), ("ema-pytorch:every=1,after=1", 0)])
def test_ema_pytorch_warmup(warmup, late):
    model = nn.Linear(30 + late, 1, bias=False)
    ema = pytest.importorskip("ema_pytorch").EMA(model, beta=0.75, update_every=1, update_after_step=late)
    check_schedule(model, ema.update, ema.ema_model.weight, warmup)
