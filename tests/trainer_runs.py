"""Whole run folders, laid out as each trainer leaves them.

Save n (1, 2, 3) is at step 100 n. Its raw weights are all n, its EMA n + 0.5, a second EMA n + 0.25, and its optimizer
moments -7. By any metric, save 2 is the best and save 3 the worst. Configs and logs are abridged.
"""

import base64
import hashlib
import io
import json
import os
import pickle
import random
import shutil
import struct
import sys
import tarfile
import types
import zipfile
from argparse import Namespace
from collections import OrderedDict
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

SAVES = (1, 2, 3)
LOSS = {1: 0.5, 2: 0.25, 3: 0.75}
EVENTS = "events.out.tfevents.1700000000.host.1.0"
PNG = b"\x89PNG\r\n\x1a\n"
TOKENIZER = {"tokenizer.json": {"model": {"type": "BPE"}}, "tokenizer_config.json": {"model_max_length": 8}}
LLAMA = {"config.json": {"model_type": "llama"}, "generation_config.json": {"eos_token_id": 2}}
LORA_CONFIG = {"peft_type": "LORA", "r": 1, "lora_alpha": 2, "target_modules": ["layer"]}
STAND_INS = {}


def full(value, *shape, dtype=torch.float32):
    return torch.full(shape, float(value), dtype=dtype)


def weights(value, prefix="", dtype=torch.float32):
    shapes = {"layer.weight": (2, 3), "layer.bias": (2,)}
    return OrderedDict((prefix + name, full(value, *shape, dtype=dtype)) for name, shape in shapes.items())


def lora(value, down, up, dtype=torch.float32):
    return {down: full(value, 1, 3, dtype=dtype), up: full(value, 2, 1, dtype=dtype)}


def peft_lora(value):
    return lora(value, "base_model.model.layer.lora_A.weight", "base_model.model.layer.lora_B.weight")


def moments(n, like):
    return {"step": full(100 * n), "exp_avg": torch.full_like(like, -7), "exp_avg_sq": torch.full_like(like, -7)}


def adam(n, parameters=None):
    state = {index: moments(n, tensor) for index, tensor in enumerate((parameters or weights(n)).values())}
    return {"state": state, "param_groups": [{"lr": 0.001, "betas": (0.9, 0.999), "params": list(state)}]}


def flat_adam(n):
    """The optimizer's state under dotted parameter names, as distributed checkpoints hold it."""
    flat = {}
    for name, tensor in weights(n).items():
        flat |= {f"state.{name}.{key}": value for key, value in moments(n, tensor).items()}
        flat[f"param_groups.{name}.lr"] = 0.001
    return flat


def schedule(n):
    return {"base_lrs": [0.001], "last_epoch": 100 * n, "_step_count": 100 * n + 1, "_last_lr": [0.001]}


def torch_rng():
    return torch.Generator().manual_seed(0).get_state()


def python_rng():
    return random.Random(0).getstate()


def stand_in(name, base=object):
    """A class that pickles under another library's dotted name."""
    module, _, short = name.rpartition(".")
    return STAND_INS.setdefault(name, type(short, (base,), {"__module__": module}))


def foreign(name, **attributes):
    instance = stand_in(name)()
    vars(instance).update(attributes)
    return instance


@contextmanager
def importable():
    """Pickle imports each class that it names, so the stand-ins' modules exist for the length of one save."""
    modules = {}
    for name, value in STAND_INS.items():
        *parts, short = name.split(".")
        for depth in range(1, len(parts) + 1):
            path = ".".join(parts[:depth])
            module = modules.setdefault(path, types.ModuleType(path))
        setattr(module, short, value)
    hidden = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(hidden)


def pickled(value):
    with importable():
        return pickle.dumps(value)


def torch_bytes(value):
    buffer = io.BytesIO()
    with importable():
        torch.save(value, buffer)
    return buffer.getvalue()


def write(folder, files):
    """Bytes and text go in as they are, a Path makes a link, and the suffix decides the rest."""
    for name, value in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(value, Path):
            path.symlink_to(value)
        elif isinstance(value, bytes):
            path.write_bytes(value)
        elif isinstance(value, str):
            path.write_text(value)
        elif path.suffix == ".json":
            path.write_text(json.dumps(value))
        elif path.suffix == ".safetensors":
            path.write_bytes(safetensors.torch.save(value, {"format": "pt"}))
        else:
            path.write_bytes(torch_bytes(value))


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            with archive.open(name, "w", force_zip64=name.endswith(".pth")) as member:
                member.write(data)
    return buffer.getvalue()


def table(rows):
    return "".join(",".join(map(str, line)) + "\n" for line in [rows[0], *(row.values() for row in rows)])


def half_module(value, kind=torch.nn.Module):
    module = kind()
    module.layer = torch.nn.utils.skip_init(torch.nn.Linear, 3, 2)
    module.load_state_dict(weights(value))
    return module.half().eval().requires_grad_(False)


def litgpt_files(hyperparameters=""):
    settings = "checkpoint_dir: checkpoints/base\nprecision: 32-true\n" + hyperparameters
    return {**LLAMA, **TOKENIZER, "model_config.yaml": "name: tiny\nn_layer: 1\n", "hyperparameters.yaml": settings}


def litgpt_finetune(root, hyperparameters=""):
    """Writes what the finetuning scripts share, and returns the four model folders."""
    folders = [*(root / f"step-{100 * n:06d}" for n in SAVES), root / "final"]
    for folder in folders:
        write(folder, {**litgpt_files(hyperparameters), "prompt_style.yaml": "class_path: litgpt.prompts.Alpaca\n"})
    rows = [{"step": 400 * n, "val_loss": LOSS[n]} for n in SAVES]
    write(root, {"logs/csv/version_0/metrics.csv": table(rows)})
    return folders


def litgpt(root):
    """Lightning-AI/litgpt, litgpt/pretrain.py."""
    for folder, n in [*((f"step-{100 * n:08d}", n) for n in SAVES), ("final", 3)]:
        state = {
            "model": weights(n),
            "optimizer": adam(n),
            "train_dataloader": {"current_epoch": 0, "num_samples_yielded": 400 * n},
            "iter_num": 400 * n,
            "step_count": 100 * n,
        }
        files = litgpt_files() | {"hyperparameters.yaml": "model_name: tiny\nprecision: 32-true\n"}
        write(root / folder, {"lit_model.pth": state, **files})
    write(root, {f"logs/tensorboard/version_0/{EVENTS}": b""})


def litgpt_full(root):
    """Lightning-AI/litgpt, litgpt/finetune/full.py."""
    *folders, final = litgpt_finetune(root)
    for n, folder in enumerate(folders, 1):
        state = {"model": weights(n), "optimizer": adam(n), "scheduler": schedule(n)}
        write(folder, {"lit_model.pth": {**state, "iter_num": 400 * n, "step_count": 100 * n}})
    write(final, {"lit_model.pth": {"model": weights(3)}})


def litgpt_lora(root):
    """Lightning-AI/litgpt, litgpt/finetune/lora.py and litgpt/scripts/merge_lora.py."""
    for n, folder in zip((*SAVES, 3), litgpt_finetune(root, "lora_r: 1\nlora_alpha: 2\n"), strict=True):
        write(folder, {"lit_model.pth.lora": {"model": lora(n, "layer.lora_A", "layer.lora_B")}})
    write(root, {"final/lit_model.pth": dict(weights(3))})


def torchtune_files(root, n):
    write(root, {"torchtune_config.yaml": "epochs: 3\n", "logs/log_1700000000.txt": "Step 1 | loss:1.0 \n"})
    write(root / f"epoch_{n - 1}", {**LLAMA, **TOKENIZER, "original_repo_id.json": {"repo_id": "example/base"}})


def recipe_state(n):
    return {
        "optimizer": adam(n),
        "seed": 0,
        "epochs_run": n,
        "total_epochs": 3,
        "max_steps_per_epoch": None,
        "steps_run": 100 * n,
        "total_training_steps": 300,
        "dataloader": {"_num_yielded": 100},
        "val_dataloader": None,
    }


def torchtune(root):
    """pytorch/torchtune, torchtune/training/checkpointing/_checkpointer.py and _checkpoint_client.py."""
    for n in SAVES:
        torchtune_files(root, n)
        write(root / f"epoch_{n - 1}", {"model.safetensors": weights(n, "model.")})
        if n < 3:
            write(root / f"epoch_{n - 1}", {"recipe_state.pt": recipe_state(n)})


def torchtune_lora(root):
    """pytorch/torchtune, recipes/lora_finetune_single_device.py and training/checkpointing/_checkpointer.py."""
    for n in SAVES:
        torchtune_files(root, n)
        folder, adapter = root / f"epoch_{n - 1}", lora(n, "layer.lora_a.weight", "layer.lora_b.weight")
        files = {
            "model.safetensors": weights(n, "model."),
            "adapter_model.pt": adapter,
            "adapter_model.safetensors": peft_lora(n),
            "adapter_config.json": LORA_CONFIG,
        }
        if n < 3:
            unknown = {"steps_run": None, "total_training_steps": None}
            files["recipe_state.pt"] = recipe_state(n) | unknown | {"optimizer": adam(n, adapter)}
        write(folder, files)
        (folder / "adapter_model").mkdir()


def torchtune_0_6(root):
    """pytorch/torchtune at v0.6.1, torchtune/training/checkpointing/_checkpointer.py."""
    for n in SAVES:
        torchtune_files(root, n)
        state = weights(n, "model.")
        shards = {name: f"model-{index:05d}-of-00002.safetensors" for index, name in enumerate(state, 1)}
        files = {shard: {name: state[name]} for name, shard in shards.items()}
        files["model.safetensors.index.json"] = {"metadata": {"total_size": 32}, "weight_map": shards}
        write(root / f"epoch_{n - 1}", files)
    kept = ("optimizer", "seed", "epochs_run", "total_epochs", "max_steps_per_epoch", "dataloader")
    write(root, {"recipe_state/recipe_state.pt": {key: recipe_state(2)[key] for key in kept}})


def olmo_dcp(folder, state):
    """OLMo-core's writer has its own class for storage records."""
    dcp.save(state, checkpoint_id=folder, no_dist=True)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for index, record in metadata.storage_data.items():
        fields = {key: getattr(record, key) for key in ("relative_path", "offset", "length")}
        metadata.storage_data[index] = foreign("olmo_core.distributed.checkpoint.filesystem._StorageInfo", **fields)
    write(folder, {".metadata": pickled(metadata)})


def olmo_core(root):
    """allenai/OLMo-core, src/olmo_core/train/checkpoint.py and distributed/checkpoint/filesystem.py."""
    for n in (0, *SAVES):
        folder = root / f"step{100 * n}"
        olmo_dcp(folder / "model_and_optim", {"model": weights(n), "optim": flat_adam(n)})
        trainer = {
            "global_step": 100 * n,
            "global_train_tokens_seen": 800 * n,
            "global_train_petaflops": 0.0,
            "max_steps": 300,
            "data_loader": {"batches_processed": 100 * n, "epoch": 1},
            "epoch": 1,
            "world_size": 1,
            "rng": {"python": {"state": python_rng()}, "torch": {"state": torch_rng()}},
            "callbacks": {"checkpointer": {}, "config_saver": {}},
        }
        files = {
            "train/rank0.pt": trainer,
            ".metadata.json": {"ephemeral": False, "version": "2.5.0"},
            "config.json": {"model": {"d_model": 3, "_CLASS_": "olmo_core.nn.transformer.config.TransformerConfig"}},
            "data_paths.txt": "part-0.npy\n",
        }
        write(folder, files)


def olmo_core_merged(root):
    """allenai/OLMo-core, src/olmo_core/train/callbacks/model_merger.py and metric_saver.py."""
    olmo_core(root)
    olmo_dcp(root / "step300-merged/model_and_optim", {"model": weights(3.5)})
    write(root, {f"metrics_step{100 * n}.json": {"train/CE loss": LOSS[n]} for n in SAVES})
    write(root, {"metrics.json": {"train/CE loss": LOSS[3]}})


def torchtitan(root):
    """pytorch/torchtitan, torchtitan/components/checkpointer/dcp.py."""
    for n in SAVES:
        training = {
            "optimizer": flat_adam(n),
            "lr_scheduler": schedule(n),
            "dataloader": {"version": 1, "dp_world_size": 1, "dp_rank_0": {"next_index": 100 * n}},
            "train_state": {"step": 100 * n, "ntokens_seen": 800 * n},
        }
        state = weights(n) | (training if n < 3 else {})
        dcp.save(state, checkpoint_id=root / f"checkpoint/step-{100 * n}", no_dist=True)
    write(root, {f"tb/20240101-0000/{EVENTS}": b""})


def nanogpt(root):
    """karpathy/nanoGPT, train.py."""
    shape = {"n_layer": 1, "n_head": 1, "n_embd": 3, "block_size": 8, "bias": True, "dropout": 0.0}
    state = {
        "model": weights(3, "_orig_mod."),
        "optimizer": adam(3),
        "model_args": {**shape, "vocab_size": 2},
        "iter_num": 300,
        "best_val_loss": full(LOSS[3]),
        "config": {**shape, "out_dir": "out", "max_iters": 300, "always_save_checkpoint": True, "compile": True},
    }
    write(root, {"ckpt.pt": state})


def lightning_state(n, callback, paths):
    """`paths` gives each save's file name."""
    scores = {paths[save]: full(LOSS[save]) for save in SAVES[:n]}
    best, worst = min(scores, key=scores.get), max(scores, key=scores.get)
    options = {"monitor": "val_loss", "mode": "min", "every_n_train_steps": 0, "every_n_epochs": 1}
    options["train_time_interval"] = None
    record = {
        "monitor": "val_loss",
        "best_model_score": scores[best],
        "best_model_path": best,
        "current_score": full(LOSS[n]),
        "dirpath": "checkpoints",
        "best_k_models": scores,
        "kth_best_model_path": worst,
        "kth_value": scores[worst],
        "last_model_path": "",
    }
    return {
        "epoch": n - 1,
        "global_step": 100 * n,
        "pytorch-lightning_version": "2.6.0",
        "state_dict": weights(n),
        "loops": {"fit_loop": {"epoch_loop.state_dict": {"_batches_that_stepped": 100 * n}}},
        "callbacks": {f"{callback}{options}": record},
        "optimizer_states": [adam(n)],
        "lr_schedulers": [schedule(n)],
        "hparams_name": "kwargs",
        "hyper_parameters": {"lr": 0.001},
    }


def nemo(root):
    """NVIDIA/NeMo, nemo/utils/exp_manager.py and nemo/utils/callbacks/nemo_model_checkpoint.py."""
    stems = {n: f"checkpoints/asr--val_loss={LOSS[n]:.4f}-epoch={n - 1}" for n in SAVES}
    paths = {n: f"{stem}.ckpt" for n, stem in stems.items()}
    last = f"checkpoints/asr--val_loss={LOSS[3]:.4f}-epoch=3-last"
    for stem, n, epoch in [*((stems[n], n, n - 1) for n in SAVES), (last, 3, 3)]:
        state = lightning_state(n, "NeMoModelCheckpoint", paths) | {"epoch": epoch}
        state["hyper_parameters"] = {"cfg": foreign("omegaconf.dictconfig.DictConfig", _content={})}
        shadow = [torch.nn.Parameter(tensor) for tensor in weights(n + 0.5).values()]
        optimizer = {"opt": adam(n), "ema": shadow, "current_step": 100 * n, "decay": 0.999, "every_n_steps": 1}
        ema = state | {"state_dict": weights(n + 0.5), "optimizer_states": [optimizer]}
        write(root, {f"{stem}.ckpt": state, f"{stem}-EMA.ckpt": ema})
    members = {
        "./model_config.yaml": b"target: nemo.collections.asr.models.EncDecCTCModelBPE\n",
        "./model_weights.ckpt": torch_bytes(weights(3)),
        f"./{'0' * 32}_tokenizer.model": b"\n\x00",
    }
    with tarfile.open(root / "checkpoints/asr.nemo", "w") as archive:
        top = tarfile.TarInfo(".")
        top.type = tarfile.DIRTYPE
        archive.addfile(top)
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    logs = ["git-info.log", "lightning_logs.txt", "nemo_error_log.txt", "nemo_log_globalrank-0_localrank-0.txt", EVENTS]
    write(root, {**dict.fromkeys(logs, ""), "cmd-args.log": "train.py", "hparams.yaml": "cfg: {}\n"})


def espnet(root, epochs=3):
    """espnet/espnet, espnet2/train/trainer.py and reporter.py, and espnet2/main_funcs/average_nbest_models.py."""
    stats, log = {}, ""
    for n in range(1, epochs + 1):
        loss = LOSS.get(n, 0.875)
        shared = {"loss": loss, "acc": 1 - loss, "time": timedelta(seconds=60)}
        stats[n] = {"train": {**shared, "total_count": 100 * n}, "valid": {**shared, "total_count": 10 * n}}
        scores = f"loss={loss:.3f}, acc={1 - loss:.3f}"
        log += f"INFO: {n}epoch results: [train] {scores}, total_count={100 * n}, [valid] {scores}\n"
        write(root, {f"{n}epoch.pth": weights(n), f"att_ws/utt1/decoder.src_attn.{n}ep.png": PNG})
    state = {
        "model": weights(epochs),
        "reporter": {"stats": stats, "epoch": epochs},
        "optimizers": [adam(epochs)],
        "schedulers": [schedule(epochs)],
        "scaler": None,
    }
    files = {
        "checkpoint.pth": state,
        "latest.pth": Path(f"{epochs}epoch.pth"),
        "valid.acc.best.pth": Path("2epoch.pth"),
        f"valid.acc.ave_{epochs}best.pth": weights((epochs + 1) / 2),
        "valid.acc.ave.pth": Path(f"valid.acc.ave_{epochs}best.pth"),
        "config.yaml": f"keep_nbest_models: {epochs}\nbest_model_criterion:\n- - valid\n  - acc\n  - max\n",
        "train.log": log,
        "images/acc.png": PNG,
        "images/loss.png": PNG,
        f"tensorboard/train/{EVENTS}": b"",
        f"tensorboard/valid/{EVENTS}": b"",
    }
    write(root, files)


def ultralytics(root, save_period=1):
    """ultralytics/ultralytics, ultralytics/engine/trainer.py."""
    kind = stand_in("ultralytics.nn.tasks.DetectionModel", torch.nn.Module)
    arguments = {"task": "detect", "mode": "train", "epochs": 3 * save_period, "save_period": save_period}
    rows, states = [], []
    for epoch in range(3 * save_period):
        n = 1 + epoch / save_period
        loss = LOSS.get(n, 0.125 if n == 2.5 else 0.875)
        metrics = {"metrics/mAP50(B)": 1 - loss / 2, "metrics/mAP50-95(B)": 1 - loss, "val/box_loss": loss}
        rows.append({"epoch": epoch + 1, "time": 60.0 * (epoch + 1), "train/box_loss": loss, **metrics, "lr/pg0": 0.01})
        model = half_module(n + 0.5, kind)
        model.args, model.names, model.yaml, model.stride = arguments, {0: "cat"}, {"nc": 1}, full(32, 1)
        state = {
            "epoch": epoch,
            "best_fitness": max(row["metrics/mAP50-95(B)"] for row in rows),
            "model": None,
            "ema": model,
            "updates": 100 * (epoch + 1),
            "modelopt": None,
            "optimizer": adam(epoch + 1, weights(n, dtype=torch.float16)),
            "scaler": {},
            "train_args": arguments,
            "train_metrics": {**metrics, "fitness": 1 - loss},
            "train_results": {column: [row[column] for row in rows] for column in rows[0]},
            "date": f"2024-01-01T00:{epoch:02d}:00+00:00",
            "version": "8.4.190",
            "git": {"root": "None", "branch": None, "commit": None, "message": None, "origin": None},
            "license": "AGPL-3.0 (https://ultralytics.com/license)",
            "docs": "https://docs.ultralytics.com",
        }
        states.append(state)
        if epoch % save_period == 0:
            write(root, {f"weights/epoch{epoch}.pt": state})
    best = max(states, key=lambda state: state["train_metrics"]["fitness"])
    cleared = dict.fromkeys(["optimizer", "best_fitness", "ema", "updates", "scaler"])
    for name, state in {"last": states[-1], "best": best}.items():
        changes = {"model": state["ema"], "epoch": -1, "train_results": states[-1]["train_results"]}
        write(root, {f"weights/{name}.pt": state | cleared | changes})
    write(root, {"args.yaml": "".join(f"{key}: {value}\n" for key, value in arguments.items())})
    write(root, {"results.csv": table(rows), "results.png": PNG, "confusion_matrix.png": PNG})


def npy(values, shape):
    header = repr({"descr": "<f8", "fortran_order": False, "shape": shape}).ljust(117) + "\n"
    return b"\x93NUMPY\x01\x00" + struct.pack(f"<H118s{len(values)}d", 118, header.encode(), *values)


def sb3_run(root, members):
    """`members(n)` gives the torch files in the n-th archive."""
    archives = {}
    for n in SAVES:
        policy = pickled(stand_in("stable_baselines3.common.policies.BasePolicy"))
        data = {
            "policy_class": {":type:": "<class 'abc.ABCMeta'>", ":serialized:": base64.b64encode(policy).decode()},
            "num_timesteps": 100 * n,
            "_total_timesteps": 300,
            "_n_updates": 10 * n,
            "_episode_num": n,
            "n_envs": 1,
        }
        archives[n] = zipped(
            {
                "data": json.dumps(data, indent=4).encode(),
                **{f"{name}.pth": torch_bytes(state) for name, state in members(n).items()},
                "_stable_baselines3_version": b"2.9.0",
                "system_info.txt": b"- Stable-Baselines3: 2.9.0\n",
            }
        )
        statistics = foreign("stable_baselines3.common.running_mean_std.RunningMeanStd", mean=[-7.0], var=[1.0])
        normalizer = foreign("stable_baselines3.common.vec_env.vec_normalize.VecNormalize", obs_rms=statistics)
        write(root, {f"rl_model_{100 * n}_steps.zip": archives[n]})
        write(root, {f"rl_model_vecnormalize_{100 * n}_steps.pkl": pickled(normalizer)})
    evaluations = {
        "timesteps.npy": npy([100 * n for n in SAVES], (3,)),
        "results.npy": npy([1 - LOSS[n] for n in SAVES], (3, 1)),
        "ep_lengths.npy": npy([10, 10, 10], (3, 1)),
    }
    write(root, {"best_model.zip": archives[2], "evaluations.npz": zipped(evaluations)})


def stable_baselines3(root):
    """DLR-RM/stable-baselines3, stable_baselines3/common/callbacks.py and save_util.py, and sac/sac.py."""

    def members(n):
        entropy = {"log_ent_coef": full(n, 1)}
        return {
            "pytorch_variables": entropy,
            "policy": weights(n, "actor.") | weights(n, "critic.") | weights(n + 0.5, "critic_target."),
            "actor.optimizer": adam(n),
            "critic.optimizer": adam(n),
            "ent_coef_optimizer": adam(n, entropy),
        }

    sb3_run(root, members)
    for n in SAVES:
        buffer = foreign("stable_baselines3.common.buffers.ReplayBuffer", pos=100 * n, observations=[[-7.0] * 3])
        write(root, {f"rl_model_replay_buffer_{100 * n}_steps.pkl": pickled(buffer)})


def stable_baselines3_ppo(root):
    """DLR-RM/stable-baselines3, stable_baselines3/common/on_policy_algorithm.py and save_util.py."""
    sb3_run(root, lambda n: {"pytorch_variables": {}, "policy": weights(n), "policy.optimizer": adam(n)})


def trainer_run(root, name, state, files):
    arguments = foreign("transformers.training_args.TrainingArguments", output_dir=root.name, save_steps=100)
    files = {**files, **TOKENIZER, "training_args.bin": arguments}
    history = []
    for n in SAVES:
        history.append({"epoch": float(n), "learning_rate": 0.001, "loss": 1 / n, "step": 100 * n})
        history.append({"epoch": float(n), "eval_loss": LOSS[n], "eval_runtime": 1.0, "step": 100 * n})
        best = min(n, 2)
        progress = {
            "best_global_step": 100 * best,
            "best_metric": LOSS[best],
            "best_model_checkpoint": f"{root.name}/checkpoint-{100 * best}",
            "epoch": float(n),
            "global_step": 100 * n,
            "is_world_process_zero": True,
            "log_history": history,
            "max_steps": 300,
        }
        training = {
            "optimizer.pt": adam(n, state(n)),
            "scheduler.pt": schedule(n),
            "rng_state.pth": {"python": python_rng(), "cpu": torch_rng()},
            "trainer_state.json": progress,
        }
        write(root / f"checkpoint-{100 * n}", {name: state(n), **files, **training})
    write(root, {name: state(3), **files, f"runs/Jan01_00-00-00_host/{EVENTS}": b""})


def hf_trainer(root):
    """huggingface/transformers, src/transformers/trainer_callback.py, and a folder that Trainer wrote."""
    trainer_run(root, "model.safetensors", weights, LLAMA)


def peft(root):
    """huggingface/peft, src/peft/peft_model.py."""
    files = {"adapter_config.json": LORA_CONFIG, "README.md": "---\nlibrary_name: peft\n---\n"}
    trainer_run(root, "adapter_model.safetensors", peft_lora, files)


def lightning(root):
    """Lightning-AI/pytorch-lightning, src/lightning/pytorch/callbacks/model_checkpoint.py and weight_averaging.py."""
    folder = root / "lightning_logs/version_0"
    paths = {n: f"checkpoints/epoch={n - 1}-step={100 * n}.ckpt" for n in SAVES}
    for n in SAVES:
        averaged = {
            "state_dict": dict(weights(n + 0.5)),
            "current_model_state": weights(n),
            "averaging_state": {"n_averaged": torch.tensor(100 * n)},
        }
        write(folder, {paths[n]: lightning_state(n, "ModelCheckpoint", paths) | averaged})
    shutil.copy(folder / paths[3], folder / "checkpoints/last.ckpt")
    rows = [{"epoch": n - 1, "step": 100 * n - 1, "val_loss": LOSS[n]} for n in SAVES]
    write(folder, {"hparams.yaml": "lr: 0.001\n", "metrics.csv": table(rows)})


def mmengine(root):
    """open-mmlab/mmengine, mmengine/runner/runner.py, mmengine/hooks/checkpoint_hook.py and ema_hook.py."""
    config = "custom_hooks = [\n    dict(momentum=0.0002, type='EMAHook'),\n]\n"
    scalars = ""
    for n in SAVES:
        history = foreign("mmengine.logging.history_buffer.HistoryBuffer", max_length=1000000, _log_history=[1 / n])
        meta = {"epoch": n, "iter": 100 * n, "cfg": config, "seed": 0, "experiment_name": "tiny_20240101_000000"}
        state = {
            "meta": {**meta, "time": "20240101_000000", "mmengine_version": "0.10.7"},
            "state_dict": weights(n + 0.5),
            "message_hub": {
                "log_scalars": {"train/loss": history},
                "runtime_info": {"epoch": n - 1, "iter": 100 * n - 1, "max_iters": 300},
                "resumed_keys": {"train/loss": True},
            },
            "ema_state_dict": {"steps": torch.tensor(100 * n), **weights(n, "module.")},
        }
        write(root, {f"epoch_{n}.pth": {**state, "optimizer": adam(n), "param_schedulers": [{"last_step": n}]}})
        if n == 2:
            write(root, {"best_accuracy_top1_epoch_2.pth": state})
        scalars += json.dumps({"accuracy/top1": 100 * (1 - LOSS[n]), "step": n}) + "\n"
    write(root, {"tiny.py": config, "last_checkpoint": str(root / "epoch_3.pth")})
    logs = {"vis_data/scalars.json": scalars, "vis_data/20240101_000000.json": scalars, "vis_data/config.py": config}
    write(root / "20240101_000000", {"20240101_000000.log": "", **logs})


def lakonlab(root):
    """Lakonik/LakonLab, lakonlab/runner/checkpoint.py."""
    for n in SAVES:
        state = {
            "meta": {"iter": 100 * n, "epoch": 1, "mmcv_version": "1.7.2", "time": "Mon Jan  1 00:00:00 2024"},
            "state_dict": weights(n, "diffusion.") | weights(n + 0.5, "diffusion_ema."),
            "optimizer": {"diffusion": adam(n)},
        }
        write(root, {f"iter_{100 * n}.pth": state})
    write(root, {"latest.pth": Path("iter_300.pth")})


def accelerate_files(n, parameters=None):
    states = {"step": 0, "random_state": python_rng(), "torch_manual_seed": torch_rng()}
    return {"optimizer.bin": adam(n, parameters), "scheduler.bin": schedule(n), "random_states_0.pkl": states}


def diffusers(root):
    """huggingface/diffusers, examples/text_to_image/train_text_to_image.py and src/diffusers/training_utils.py."""

    def component(value, kind="UNet2DConditionModel", **settings):
        config = {"_class_name": kind, "_diffusers_version": "0.36.0", **settings}
        return {"config.json": config, "diffusion_pytorch_model.safetensors": weights(value)}

    ema = {"decay": 0.9999, "min_decay": 0.0, "update_after_step": 0, "use_ema_warmup": False}
    ema |= {"inv_gamma": 1.0, "power": 2 / 3}
    for n in SAVES:
        folder = root / f"checkpoint-{100 * n}"
        write(folder, accelerate_files(n))
        write(folder / "unet", component(n))
        write(folder / "unet_ema", component(n + 0.5, optimization_step=100 * n, **ema))
    write(root / "unet", component(3.5))
    write(root / "vae", component(9, "AutoencoderKL"))
    index = {
        "_class_name": "StableDiffusionPipeline",
        "unet": ["diffusers", "UNet2DConditionModel"],
        "vae": ["diffusers", "AutoencoderKL"],
        "scheduler": ["diffusers", "PNDMScheduler"],
        "text_encoder": ["transformers", "CLIPTextModel"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
    }
    files = {
        "model_index.json": index,
        "scheduler/scheduler_config.json": {"_class_name": "PNDMScheduler"},
        "text_encoder/config.json": {"model_type": "clip_text_model"},
        "text_encoder/model.safetensors": weights(9),
        f"logs/text2image-fine-tune/{EVENTS}": b"",
    }
    write(root, files)
    write(root / "tokenizer", TOKENIZER)


def kohya(root):
    """kohya-ss/sd-scripts, train_network.py, library/train_util.py and networks/lora.py."""
    for n, stem in enumerate(["style-000001", "style-000002", "style"], 1):
        trained = lora(n, "lora_unet_layer.lora_down.weight", "lora_unet_layer.lora_up.weight")
        network = {**trained, "lora_unet_layer.alpha": full(1)}
        halves = {name: tensor.half() for name, tensor in network.items()}
        plain = safetensors.torch.save(halves)
        metadata = {
            "ss_steps": str(100 * n),
            "ss_epoch": str(n),
            "ss_num_epochs": "3",
            "ss_output_name": "style",
            "ss_network_module": "networks.lora",
            "ss_network_dim": "1",
            "ss_network_alpha": "1",
            "sshs_model_hash": hashlib.sha256(plain[8 + int.from_bytes(plain[:8], "little") :]).hexdigest(),
            "sshs_legacy_hash": hashlib.sha256(b"").hexdigest()[:8],
        }
        write(root, {f"{stem}.safetensors": safetensors.torch.save(halves, metadata)})
        files = {"model.safetensors": network, "train_state.json": {"current_epoch": n, "current_step": 100 * n}}
        write(root / f"{stem}-state", files | accelerate_files(n, trained))


def timm(root):
    """huggingface/pytorch-image-models, timm/utils/checkpoint_saver.py and train.py."""
    for n in SAVES:
        state = {
            "epoch": n - 1,
            "arch": "resnet18",
            "optimizer": adam(n),
            "version": 2,
            "args": Namespace(model="resnet18", model_ema=True, model_ema_decay=0.9998, eval_metric="top1"),
            "state_dict": weights(n),
            "state_dict_ema": weights(n + 0.5),
            "metric": 100 * (1 - LOSS[n]),
        }
        write(root, {f"checkpoint-{n - 1}.pth.tar": state})
    os.link(root / "checkpoint-2.pth.tar", root / "last.pth.tar")
    os.link(root / "checkpoint-1.pth.tar", root / "model_best.pth.tar")
    rows = [
        {"epoch": n - 1, "train_loss": 1 / n, "eval_loss": LOSS[n], "eval_top1": 100 * (1 - LOSS[n])} for n in SAVES
    ]
    write(root, {"args.yaml": "model: resnet18\neval_metric: top1\n", "summary.csv": table(rows)})


def fairseq(root):
    """facebookresearch/fairseq, fairseq/trainer.py and fairseq/checkpoint_utils.py."""
    for n in SAVES:
        best = LOSS[min(n, 2)]
        history = {"criterion_name": "CrossEntropyCriterion", "optimizer_name": "FairseqAdam"}
        state = {
            "args": None,
            "cfg": {
                "model": Namespace(arch="transformer"),
                "checkpoint": {"best_checkpoint_metric": "loss", "maximize_best_checkpoint_metric": False},
                "ema": {"store_ema": True, "ema_decay": 0.9999, "ema_start_update": 0, "ema_fp32": False},
            },
            "model": weights(n),
            "criterion": None,
            "optimizer_history": [{**history, "lr_scheduler_state": {"best": best}, "num_updates": 100 * n}],
            "task_state": {},
            "extra_state": {
                "metrics": {},
                "previous_training_time": 60.0 * n,
                "ema": weights(n + 0.5),
                "train_iterator": {"version": 2, "epoch": n + 1, "iterations_in_epoch": 0, "shuffle": True},
                "val_loss": LOSS[n],
                "best": best,
            },
            "last_optimizer_state": adam(n),
        }
        write(root, {f"checkpoint{n}.pt": state})
    shutil.copy(root / "checkpoint2.pt", root / "checkpoint_best.pt")
    shutil.copy(root / "checkpoint3.pt", root / "checkpoint_last.pt")


def deepspeed_zero2(root):
    """microsoft/DeepSpeed, deepspeed/runtime/engine.py and deepspeed/runtime/zero/stage_1_and_2.py."""
    common = {"ds_config": {"bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}, "ds_version": "0.16.4"}
    for n in SAVES:
        model = {
            "module": weights(n, dtype=torch.bfloat16),
            "buffer_names": [],
            "optimizer": None,
            "param_shapes": [OrderedDict((name, tensor.shape) for name, tensor in weights(n).items())],
            "frozen_param_shapes": None,
            "shared_params": {},
            "frozen_param_fragments": None,
            "lr_scheduler": schedule(n),
            "data_sampler": None,
            "random_ltd": None,
            "sparse_tensor_module_names": set(),
            "skipped_steps": 0,
            "global_steps": 100 * n,
            "global_samples": 800 * n,
            "dp_world_size": 2,
            "mp_world_size": 1,
        }
        files = {"mp_rank_00_model_states.pt": model | common}
        for rank, spans in enumerate([{"layer.weight": (4, 0)}, {"layer.weight": (2, 0), "layer.bias": (2, 2)}]):
            slices = {
                name: foreign("deepspeed.utils.tensor_fragment.fragment_address", numel=count, start=start)
                for name, (count, start) in spans.items()
            }
            optimizer = {
                "loss_scaler": foreign("deepspeed.runtime.fp16.loss_scaler.LossScaler", cur_scale=1.0, dynamic=False),
                "dynamic_loss_scale": False,
                "overflow": False,
                "clip_grad": 1.0,
                "base_optimizer_state": adam(n, {"flat": full(n, 4)}),
                "single_partition_of_fp32_groups": [full(n, 4)],
                "zero_stage": 2,
                "group_paddings": [0],
                "partition_count": [2],
                "ds_version": "0.16.4",
                "param_slice_mappings": [slices],
            }
            files[f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"] = {
                "optimizer_state_dict": optimizer,
                **common,
            }
        write(root / f"global_step{100 * n}", files)
    write(root, {"latest": "global_step300", "zero_to_fp32.py": ""})


class Persistent:
    """Pickles as a call to EDM2's rebuilding function, with the object's attributes in the argument."""

    def __init__(self, class_name, state):
        self.meta = {"type": "class", "version": 6, "module_src": "", "class_name": class_name, "state": state}

    def __reduce__(self):
        return stand_in("torch_utils.persistence._reconstruct_persistent_obj"), (self.meta,)


def edm2(root):
    """NVlabs/edm2, training/training_loop.py, torch_utils/persistence.py and torch_utils/distributed.py."""
    stand_in("torch_utils.persistence._reconstruct_persistent_obj")
    easy_dict = stand_in("dnnlib.util.EasyDict", dict)
    loss = {"P_mean": -0.4, "P_std": 1.0, "sigma_data": 0.5}
    stats = ""
    for n in (0, *SAVES):
        images, averages = 102400 * n, {0.05: n and n + 0.5, 0.1: n and n + 0.25}
        for std, value in averages.items():
            snapshot = easy_dict(
                encoder=Persistent("StandardRGBEncoder", {}),
                dataset_kwargs={"path": "images.zip"},
                loss_fn=Persistent("EDM2Loss", loss),
                ema=Persistent("Precond", vars(half_module(value))),
            )
            write(root, {f"network-snapshot-{images // 1000:07d}-{std:.3f}.pkl": pickled(snapshot)})
        if n:
            state = {
                "state": easy_dict(cur_nimg=images, total_elapsed_time=60.0 * n),
                "net": weights(n),
                "loss_fn": loss,
                "optimizer": adam(n),
                "ema": {"stds": list(averages), "emas": [weights(value) for value in averages.values()]},
            }
            write(root, {f"training-state-{images // 1000:07d}.pt": state})
            stats += json.dumps({"Loss/loss": LOSS[n], "Progress/kimg": images / 1000}) + "\n"
    write(root, {"training_options.json": {"total_nimg": 307200}, "stats.jsonl": stats, "log.txt": ""})


def ema_pytorch_post_hoc(root):
    """lucidrains/ema-pytorch, ema_pytorch/post_hoc_ema.py."""
    for n in SAVES:
        counters = {"initted": full(1, dtype=torch.float16), "step": full(100 * n, dtype=torch.float16)}
        for profile, value in enumerate([n + 0.5, n + 0.25]):
            write(root, {f"{profile}.{100 * n}.pt": {**counters, **weights(value, "ema_model.", torch.float16)}})


def icefall(root):
    """k2-fsa/icefall, icefall/checkpoint.py and egs/librispeech/ASR/zipformer/train.py."""
    for n in SAVES:
        stacked = [{"step": 100 * n, "exp_avg_sq": t[None], "delta": t[None]} for t in weights(-7).values()]
        state = {
            "model": weights(n),
            "optimizer": {**adam(n), "state": dict(enumerate(stacked))},
            "scheduler": {"epoch": n - 1, "batch": 100 * n},
            "grad_scaler": {},
            "sampler": {"epoch": n - 1, "shuffle": True},
            "model_avg": weights(n + 0.5),
            "best_train_loss": 1 / n,
            "best_valid_loss": LOSS[min(n, 2)],
            "best_train_epoch": n,
            "best_valid_epoch": min(n, 2),
            "batch_idx_train": 100 * n,
            "average_period": 100,
            "exp_dir": Path("zipformer/exp"),
            "start_epoch": 1,
            "cur_epoch": n,
            "train_loss": 1 / n,
        }
        write(root, {f"epoch-{n}.pt": state})
    shutil.copy(root / "epoch-3.pt", root / "best-train-loss.pt")
    shutil.copy(root / "epoch-2.pt", root / "best-valid-loss.pt")
    write(root, {"log/log-train-2024-01-01-00-00-00": "", f"tensorboard/{EVENTS}": b""})
