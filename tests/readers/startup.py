"""Start a training job from a command line, with Megatron's own code, as far as its scheduler.

One rank runs on the CPU among ranks that exist only on paper, and its model is a single matrix.
"""

import contextlib
import dataclasses
import traceback
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from packaging.version import Version
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.readers.oracle import TARGET, _parser, _pretend


class _FusedAdam(torch.optim.AdamW):
    """Takes the arguments that the precision-aware optimizer needs of Transformer Engine's."""

    def __init__(
        self,
        params,
        master_weight_dtype=None,
        exp_avg_dtype=None,
        exp_avg_sq_dtype=None,
        use_decoupled_grad=None,
        **others,
    ):
        super().__init__(params, lr=others["lr"])


@contextlib.contextmanager
def _process_groups(args):
    from megatron.core import parallel_state

    dist.init_process_group("fake", rank=0, world_size=args.world_size, store=FakeStore())
    try:
        parallel_state.initialize_model_parallel(
            args.tensor_model_parallel_size,
            args.pipeline_model_parallel_size,
            args.virtual_pipeline_model_parallel_size,
            context_parallel_size=args.context_parallel_size,
            expert_model_parallel_size=args.expert_model_parallel_size,
            expert_tensor_parallel_size=args.expert_tensor_parallel_size,
            num_distributed_optimizer_instances=args.num_distributed_optimizer_instances,
            use_sharp=args.use_sharp,
            sharp_enabled_group=args.sharp_enabled_group,
            order="tp-cp-ep-pp-dp" if args.use_tp_pp_dp_mapping else "tp-cp-ep-dp-pp",
            create_gloo_process_groups=False,
        )
        yield
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def _start(args, config, torch_version):
    from megatron.core import optimizer as optimizers
    from megatron.core.distributed import DistributedDataParallel
    from megatron.training import argument_utils, training

    engine = mock.Mock(FusedAdam=_FusedAdam)
    with (
        mock.patch.dict("sys.modules", {"transformer_engine.pytorch.optimizers": engine}),
        mock.patch.object(optimizers, "Adam", _FusedAdam),
        mock.patch.object(optimizers, "HAVE_EMERGING_OPTIMIZERS", True),
        mock.patch("megatron.core.utils.get_torch_version", return_value=torch_version),
        mock.patch.object(torch.optim, "AdamW", _FusedAdam),
        mock.patch.object(training, "get_args", return_value=args),
        mock.patch("torch.cuda.current_device", return_value="cpu"),
        mock.patch("torch.cuda.Stream"),
        mock.patch.object(dist, "all_gather_object", _from_every_rank),
        mock.patch("megatron.core.parallel_state.create_hierarchical_groups", _two_levels),
        mock.patch("torch.tensor", _on_cpu(torch.tensor)),
        mock.patch("torch.zeros", _on_cpu(torch.zeros)),
        _process_groups(args),
    ):
        argument_utils.pretrain_cfg_container_from_args(args)
        module = torch.nn.Linear(8, 8, bias=False)
        model = DistributedDataParallel(config, training.get_megatron_ddp_config(args), module)
        settings, _ = training.get_megatron_optimizer_config(args)
        with mock.patch("torch.Tensor.type", return_value="torch.cuda.FloatTensor"):
            optimizer = optimizers.get_megatron_optimizer(
                settings, [model], use_gloo_process_groups=False
            )
        training.get_optimizer_param_scheduler(optimizer)


def _from_every_rank(gathered, own, group=None):
    gathered[:] = [own] * len(gathered)


def _two_levels(rank, ranks, sizes, **options):
    """Megatron's own function needs einops."""
    inner = sizes[0]
    return [dist.new_group(ranks[:inner]), dist.new_group(ranks[::inner])], [None, None]


def _on_cpu(create):
    return lambda *sizes, device=None, **options: create(*sizes, **options)


def refusal(words, env=TARGET):
    """Where and why the job stops, or None if it gets to its first step."""
    env = dataclasses.replace(env, versions=TARGET.versions | env.versions)
    with _pretend(env) as arguments:
        try:
            args = _parser().parse_args(words)
            vars(args).update({k: v.copy() for k, v in vars(args).items() if type(v) is list})
            args.rank, args.world_size = 0, env.gpus
            arguments.validate_args(args)
            config = arguments.core_transformer_config_from_args(args)
            _start(args, config, Version(env.versions["torch"]))
        except Exception as error:
            site = traceback.extract_tb(error.__traceback__)[-1]
            return f"{Path(site.filename).name}: {site.line} {error}"
    return None
