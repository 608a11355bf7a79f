"""Real trainers on two CPU ranks: `python sharded_trainers.py train|resume VARIANT...`, in the working folder.

`train` saves three steps in VARIANT/run, and what each rank held then in VARIANT/held-STEP-RANK.pt. `resume` loads
VARIANT/bundle, takes a step with a learning rate of zero, and writes VARIANT/resumed-RANK.pt. That step refreshes the
weights from the masters, so it shows what training really goes on from.
"""

import multiprocessing
import os
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

STEPS = (1, 2, 3)


def network():
    """Odd sizes, a tied weight, a frozen one and a buffer."""
    layers = [torch.nn.Linear(6, 7), torch.nn.Linear(7, 7), torch.nn.Linear(7, 7), torch.nn.Linear(7, 6)]
    layers[2].weight = layers[1].weight
    layers[3].bias.requires_grad_(False)
    model = torch.nn.Sequential(*layers)
    model.register_buffer("gain", torch.ones(3))
    return model


class Fsdp:
    def __init__(self, variant, rate):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Shard

        self.model, self.alone = network(), None
        mesh = dist.init_device_mesh("cpu", (2,))
        fully_shard(self.model, mesh=mesh, shard_placement_fn=lambda p: Shard(1) if p.shape == (7, 6) else None)
        self.optimizer = torch.optim.Adam([p for p in self.model.parameters() if p.requires_grad], rate)

    def step(self):
        self.model(torch.randn(4, 6)).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self):
        from torch.distributed.checkpoint.state_dict import get_state_dict

        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def save(self, run, step):
        dcp.save(self.state() | {"step": step}, checkpoint_id=run / f"step-{step}")

    def load(self, folder):
        from torch.distributed.checkpoint.state_dict import set_state_dict

        dcp.load(alone := {"model": self.state()["model"]}, checkpoint_id=folder.with_name("weights"))
        self.alone = {name: alone["model"][name].full_tensor() for name, _ in self.model.named_parameters()}
        for parameter in self.model.parameters():
            parameter.detach().zero_()
        dcp.load(state := self.state(), checkpoint_id=folder)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        self.optimizer.param_groups[0]["lr"] = 0

    def held(self):
        whole = {name: parameter.detach().full_tensor() for name, parameter in self.model.named_parameters()}
        return {"weights": whole, "masters": whole, "alone": self.alone}


class Experts(torch.nn.Module):
    def __init__(self):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.first, self.moe = torch.nn.Linear(6, 6), MoE(6, torch.nn.Linear(6, 6), num_experts=4, ep_size=2)

    def forward(self, x):
        return self.moe(self.first(x))[0]


class DeepSpeed:
    """`zero0` to `zero3`, then `-moe`, `-universal` or `-accumulate`, which picks the bfloat16 optimizer."""

    def __init__(self, variant, rate):
        import deepspeed
        from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

        model = Experts() if "moe" in variant else network()
        trained = [p for p in model.parameters() if p.requires_grad]
        groups = [{"params": [p for p in trained if p.ndim == n], "name": str(n)} for n in (1, 2)]
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": int(variant[4]), "reduce_bucket_size": 1000},
            "checkpoint": {"load_universal": "universal" in variant and not rate},
        }
        if "accumulate" in variant:
            config["data_types"] = {"grad_accum_dtype": "fp32"}
        optimizer = torch.optim.Adam(split(groups) if "moe" in variant else groups, rate)
        self.variant, self.engine = variant, deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step(self):
        self.engine.backward(self.engine(torch.randn(4, 6).bfloat16()).float().square().mean())
        self.engine.step()

    def save(self, run, step):
        from deepspeed.checkpoint import ds_to_universal

        is_converted = "universal" in self.variant
        self.engine.save_checkpoint(saved := run.with_name("partitioned") if is_converted else run)
        if is_converted and not dist.get_rank():
            tag = f"global_step{step}"
            sys.argv[1:] = [f"--input_folder={saved / tag}", f"--output_folder={run / tag}_universal"]
            sys.argv += ["--num_extract_workers=1", "--num_merge_workers=1"]
            ds_to_universal.main(ds_to_universal.parse_arguments())

    def load(self, folder):
        self.engine.load_checkpoint(folder.parent, folder.name)
        for group in self.engine.optimizer.param_groups:
            group["lr"] = 0

    def held(self):
        from deepspeed import zero
        from deepspeed.utils import safe_get_full_fp32_param

        named = dict(self.engine.module.named_parameters())
        with zero.GatheredParameters(list(named.values())):
            weights = {name: parameter.detach().clone() for name, parameter in named.items()}
        masters = {name: safe_get_full_fp32_param(parameter) for name, parameter in named.items()}
        return {"weights": weights, "masters": {n: t.detach().clone() for n, t in masters.items() if t is not None}}


class Megatron:
    """`megatron`, or `megatron-` and a sharding type of the distributed optimizer, perhaps with `-tp` or `-buckets`."""

    def __init__(self, variant, rate):
        from megatron.core import parallel_state, tensor_parallel
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
        from megatron.core.transformer import MegatronModule, TransformerConfig

        sharding, _, layout = variant.partition("-")[2].partition("-")
        self.metadata = {"distrib_optim_sharding_type": sharding}
        ranks = 1 if sharding and layout != "tp" else 2  # of tensor parallelism
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(ranks)
        sizes = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "tensor_model_parallel_size": ranks}
        config = TransformerConfig(**sizes, use_cpu_initialization=True, bf16=True, params_dtype=torch.bfloat16)
        model = MegatronModule(config)
        own = {"config": config, "init_method": config.init_method, "bias": True, "skip_bias_add": False}
        model.up = tensor_parallel.ColumnParallelLinear(8, 12, **own)
        model.down = tensor_parallel.RowParallelLinear(12, 8, input_is_parallel=True, **own)
        buckets = {"overlap_grad_reduce": True, "bucket_size": 100} if layout == "buckets" else {}
        settings = DistributedDataParallelConfig(use_distributed_optimizer=bool(sharding), **buckets)
        self.model, self.wrapped = model, DistributedDataParallel(config, settings, model)
        precision = {"bf16": True, "params_dtype": torch.bfloat16, "use_distributed_optimizer": bool(sharding)}
        self.optimizer = get_megatron_optimizer(OptimizerConfig(lr=rate, clip_grad=0, **precision), [self.wrapped])

    def step(self):
        for parameter in self.model.parameters():
            parameter.main_grad.normal_()
        self.optimizer.step()

    def state(self, is_loading=False):
        model = self.model.sharded_state_dict()
        return {
            "model": model,
            "optimizer": self.optimizer.sharded_state_dict(model, is_loading, metadata=self.metadata),
        }

    def save(self, run, step):
        from megatron.core import dist_checkpointing

        (folder := run / f"iter_{step:07}").mkdir(parents=True, exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(self.state() | {"iteration": step}, str(folder))

    def load(self, folder):
        from megatron.core import dist_checkpointing

        # Megatron's fallback to torch's Adam has no state to load into before a step, and saves no step counters.
        self.step()
        inner = self.optimizer.chained_optimizers[0]
        if fill := getattr(inner, "_set_main_param_and_optimizer_states", None):
            inner._set_main_param_and_optimizer_states = lambda own, state: fill(own, {"step": torch.ones(())} | state)
        has_optimizer = "dp_zero_gather_scatter" not in self.metadata.values()  # whose saves cannot be bundled
        wanted = self.state(is_loading=True) if has_optimizer else {"model": self.model.sharded_state_dict()}
        state = dist_checkpointing.load(wanted, str(folder))
        self.model.load_state_dict(state["model"])
        if has_optimizer:
            self.optimizer.load_state_dict(state["optimizer"])
        else:
            self.optimizer.reload_model_params()
        for group in self.optimizer.param_groups:
            group["lr"] = 0

    def held(self):
        weights = {name: parameter.detach().clone() for name, parameter in self.model.named_parameters()}
        masters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        return {"weights": weights, "masters": {str(n): own.detach().clone() for n, own in enumerate(masters)}}


def without_cuda():
    """Megatron-Core names the GPU even on gloo."""
    torch.cuda.synchronize, torch.cuda.current_device = lambda *_: None, lambda: "cpu"
    torch.cuda.Stream = torch.cpu.Stream
    torch.cuda.stream, torch.cuda.current_stream = torch.cpu.stream, torch.cpu.current_stream
    torch.Tensor.cuda = lambda self: self
    own = torch._C.TensorBase.type
    torch.Tensor.type = lambda self, *kind: own(self, *kind) if kind else own(self).replace("torch.", "torch.cuda.")
    for name in ("tensor", "zeros", "empty"):
        setattr(torch, name, partial(on_cpu, getattr(torch, name)))


def on_cpu(make, *arguments, device=None, **settings):
    return make(*arguments, device="cpu" if device == "cuda" else device, **settings)


def work(rank, task, variants):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "DS_ACCELERATOR": "cpu"}
    dist.init_process_group("gloo", Path(f"rendezvous-{os.getppid()}").resolve().as_uri(), rank=rank, world_size=2)
    torch.set_num_threads(1)
    for variant in variants:
        kind = {"fsdp": Fsdp, "zero": DeepSpeed, "mega": Megatron}[variant[:4]]
        if kind is Megatron:
            without_cuda()
        torch.manual_seed(0)
        trainer = kind(variant, 0.05 if task == "train" else 0)
        for step in STEPS if task == "train" else ():
            trainer.step()
            trainer.save(Path(variant, "run"), step)
            torch.save(trainer.held(), f"{variant}/held-{step}-{rank}.pt")
        if task == "resume":
            trainer.load(Path(variant, "bundle"))
            trainer.step()
            torch.save(trainer.held(), f"{variant}/resumed-{rank}.pt")
    dist.barrier()
    for helper in multiprocessing.active_children():  # Megatron-Core leaves its writers' manager running
        helper.kill()
    os._exit(0)  # DeepSpeed's own clean-up aborts on gloo


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, (sys.argv[1], sys.argv[2:]), nprocs=2)
