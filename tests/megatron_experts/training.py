"""A layer under Megatron's DDP and optimizer, which trains, saves and resumes."""

import contextlib
import os
from unittest import mock

import torch

from tests.megatron_experts.layers import DEVICE, in_ddp, parameters_of, step

BF16 = {"bf16": True, "params_dtype": torch.bfloat16}


class AsIfOnCuda(torch.overrides.TorchFunctionMode):
    """The optimizers name the device of their own scalars, and accept only its tensor types."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("device") == "cuda":
            kwargs |= {"device": DEVICE}
        if function is torch.Tensor.cuda:
            return args[0].to(DEVICE)
        result = function(*args, **kwargs)
        if function is torch.Tensor.type and isinstance(result, str):
            return f"torch.cuda.{result.rpartition('.')[2]}"
        return result


class Run:
    def __init__(self, layer, distributed=True, **ddp_settings):
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

        shared = {"use_distributed_optimizer": distributed}
        if ddp_settings.get("overlap_param_gather"):
            shared["overlap_param_gather"] = True
        self.layer = layer
        self.ddp = in_ddp(layer, grad_reduce_in_fp32=True, **ddp_settings | shared)
        precision = {"bf16": layer.config.bf16, "params_dtype": layer.config.params_dtype}
        # With so large an epsilon, a step is as long as its gradient and not only of its sign.
        settings = OptimizerConfig(
            lr=10.0, adam_eps=1e3, weight_decay=0, clip_grad=0, **precision, **shared
        )
        with AsIfOnCuda():
            self.optimizer = get_megatron_optimizer(settings, [self.ddp])
        self.parts = getattr(self.optimizer, "chained_optimizers", [self.optimizer])

    def train(self, seed=0):
        """One step. Returns the layer's output and its input's gradient."""
        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        result = step(self.ddp, seed)
        if self.layer.config.delay_wgrad_compute:
            self.layer.experts.backward_dw()
        self.ddp.finish_grad_sync()
        with AsIfOnCuda():
            self.optimizer.step()
        return result

    def optimizer_state(self):
        """This rank's master weights and moments, under the grouped experts' names."""
        return {
            f"{name}.{key}": value.detach().clone()
            for part in self.parts
            for name, parameter in parameters_of(self.layer).items()
            if parameter in part.model_param_gbuf_map
            for key, value in part._get_main_param_and_optimizer_states(parameter).items()
            if key != "step"
        }

    def save(self, folder, kind="dp_reshardable"):
        from megatron.core import dist_checkpointing

        os.makedirs(folder, exist_ok=True)
        with AsIfOnCuda():
            dist_checkpointing.save(self._sharded(kind, is_loading=False), str(folder))

    def read(self, folder, kind="dp_reshardable"):
        from megatron.core import dist_checkpointing

        if not any(part.optimizer.state for part in self.parts):
            self.train(seed=99)  # torch's Adam has no state before a step
        with AsIfOnCuda():
            template = self._sharded(kind, is_loading=True)
            return dist_checkpointing.load(template, str(folder), strict="raise_all")

    def load_optimizer(self, state):
        with AsIfOnCuda(), _keeping_torchs_step(), torch.no_grad():  # 0.16 needs it in float32
            self.optimizer.load_state_dict(state)
        for part in self.parts:  # Megatron has given torch's Adam one counter for all parameters
            for moments in part.optimizer.state.values():
                if "step" in moments:  # Transformer Engine's Adam counts by group
                    moments["step"] = moments["step"].clone()

    def resume(self, folder, kind="dp_reshardable"):
        state = self.read(folder, kind)
        self.layer.load_state_dict(state["model"])
        self.load_optimizer(state["optimizer"])
        return self

    def _sharded(self, kind, is_loading):
        from megatron.core import parallel_state

        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        metadata = {"dp_cp_group": group, "distrib_optim_sharding_type": kind}
        metadata["checkpoint_version"] = 4.0
        model = self.layer.sharded_state_dict("", (), metadata)
        optimizer = self.optimizer.sharded_state_dict(model, is_loading, metadata=metadata)
        return {"model": model, "optimizer": optimizer}


@contextlib.contextmanager
def _keeping_torchs_step():
    """torch's Adam has a `step` for each parameter, which Megatron's formats leave out."""
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    put = DistributedOptimizer._set_main_param_and_optimizer_states

    def put_with_step(optimizer, parameter, tensors):
        present = optimizer._get_main_param_and_optimizer_states(parameter)
        put(optimizer, parameter, present | {k: v for k, v in tensors.items() if k != "step"})

    with mock.patch.object(DistributedOptimizer, put.__name__, put_with_step):
        yield


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []
