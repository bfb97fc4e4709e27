"""Real Megatron saves and loads small checkpoints, on the CPU, from command lines.

A launch goes as `pretrain_gpt.py` goes, through Megatron's own parser, model, optimizer and
`load_checkpoint`. It then takes optimizer steps with made-up gradients, and calls
`save_checkpoint` if it has `--save`.
"""

import contextlib
import datetime
import functools
import gc
import importlib
import multiprocessing
import os
import shlex
import tempfile
import traceback
import typing
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import typing_extensions
import yaml

from tests.layer.worlds import local_world
from tests.readers.oracle import TARGET, _parser, _pretend
from tests.resuming.no_gpu import as_if_on_a_gpu

PATIENCE = datetime.timedelta(seconds=90)
STEPS = 2
"""That a launch takes before it saves."""
_IMPORTED_LATE = ("megatron.training.training", "megatron.core.tokenizers.text", "torch._dynamo")


class Scrambled(Exception):
    """The checkpoint loads, but the optimizer's state lands on other parameters."""


def run_launches(launches, folder):
    """Run them in order, in `folder`. Gives where and why each stopped, or None."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_run_all, launches, folder).result()


def _run_all(launches, folder):
    typing.override = typing_extensions.override
    torch.set_num_threads(1)
    os.chdir(folder)
    # These two would take most of the time.
    gc.collect = lambda: 0
    yaml.safe_load = functools.partial(yaml.load, Loader=yaml.CSafeLoader)
    with warnings.catch_warnings(action="ignore"), _pretend(TARGET), as_if_on_a_gpu():
        for module in _IMPORTED_LATE:
            importlib.import_module(module)
        gc.freeze()
        return [_run(launch) for launch in launches]


def _run(launch):
    """Forked ranks need not import Megatron again, and one that fails leaves no peer waiting."""
    with tempfile.TemporaryDirectory() as meeting:
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=_rank, args=(launch, rank, meeting)) for rank in range(launch.gpus)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(2 * PATIENCE.seconds)
            rank.kill()
        stops = [Path(meeting, str(rank)).read_text() for rank in range(launch.gpus)]
    # The peers of a rank that fails find only that it is gone.
    return min(filter(None, stops), key=lambda stop: "gloo" in stop, default=None)


def _rank(launch, rank, meeting):
    stop = ""
    with local_world(meeting, rank, launch.gpus), _few_groups():
        try:
            _launch(shlex.split(launch.flags))
        except BaseException as error:  # a failed load may exit, and torch's own error is no other
            stop = _described(error)
        Path(meeting, str(rank)).write_text(stop)
        if not stop:
            with contextlib.suppress(RuntimeError):
                dist.barrier()
        for helper in multiprocessing.active_children():  # up to 0.18, a save starts one
            helper.kill()
        os._exit(0)


def _few_groups():
    """Megatron makes dozens of groups of the same ranks, and each would have its own threads."""
    new_group, groups = dist.new_group, {}

    def shared_group(ranks=None, **_):
        members = tuple(sorted(ranks or range(dist.get_world_size())))
        if members not in groups:
            groups[members] = new_group(members, timeout=PATIENCE)
        return groups[members]

    return mock.patch.object(dist, "new_group", shared_group)


def _described(error):
    where = traceback.extract_tb(error.__traceback__)[-1].name
    for inner, stack in getattr(error, "failures", {}).values():  # torch's wrapper of a load
        error, where = inner, stack[-1].name
    return f"{where}: {type(error).__name__}: {error}"[:300]


def _launch(words):
    from megatron.training import checkpointing, global_vars

    args, model, optimizer, scheduler = _set_up(words)
    if optimizer is None:
        return
    loaded = _weights(model)
    for _ in range(STEPS if args.save else 1):
        _step(args, model, optimizer, scheduler)
    # The steps move nothing, but copy the optimizer's own weights over the model's.
    if not torch.allclose(_weights(model), loaded, atol=0.01):
        raise Scrambled
    if args.save:
        # Up to 0.20 the arguments count the progress, and since 0.20 a state of its own does.
        for progress in filter(None, [args, getattr(global_vars, "_GLOBAL_TRAIN_STATE", None)]):
            progress.iteration, progress.consumed_train_samples = STEPS, scheduler.num_steps
        checkpointing.save_checkpoint(STEPS, model, optimizer, scheduler, 0)


def _weights(model):
    return torch.cat(
        [each.data.float().flatten() for chunk in model for each in chunk.parameters()]
    )


def _parsed(words):
    args = _parser().parse_args(words)
    # validate_args appends to lists, and those may be the parser's own defaults.
    vars(args).update({k: v.copy() for k, v in vars(args).items() if type(v) is list})
    args._is_global_batch_size_explicitly_specified = args.global_batch_size is not None
    args.rank, args.world_size = dist.get_rank(), dist.get_world_size()
    return args


def _set_up(words):
    from megatron.core.enums import ModelType
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training import argument_utils, arguments, global_vars, initialize, training

    parsed = _parsed(words)
    with (
        mock.patch.object(arguments, "parse_args", return_value=parsed),
        mock.patch.object(initialize, "parse_args", return_value=parsed, create=True),
        mock.patch.object(initialize, "_compile_dependencies"),
    ):
        if not hasattr(arguments, "parse_and_validate_args"):  # up to 0.17
            initialize.initialize_megatron()
        else:
            arguments.parse_and_validate_args()
        args, container = global_vars.get_args(), None
        if hasattr(argument_utils, "gpt_config_from_args"):  # since 0.19
            model_config = argument_utils.gpt_config_from_args(args)
            container = argument_utils.pretrain_cfg_container_from_args(args, model_config)
        if hasattr(global_vars, "set_run_config"):  # since 0.20
            global_vars.set_run_config(container)
            if not hasattr(initialize, "initialize_runtime_services"):  # 0.21 calls it itself
                global_vars.initialize_runtime_services(args, training=True)
                argument_utils.resolve_tokenizer_vocab_size(container, args.padded_vocab_size)
            initialize.initialize_megatron(training=True)
        elif hasattr(arguments, "parse_and_validate_args"):
            initialize.initialize_megatron()
    kind = ModelType.encoder_or_decoder
    if container is None:
        return args, *training.setup_model_and_optimizer(_early_model, kind)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    built = training.setup_model_and_optimizer(kind, cfg_container=container, pg_collection=groups)
    return args, *built


def _early_model(pre_process=True, post_process=True, vp_stage=None, config=None, **groups):
    """Up to 0.18, the builder of the model lies beside `pretrain_gpt.py`, and is in no wheel."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt import gpt_layer_specs as specs
    from megatron.training import arguments, get_args

    args = get_args()
    config = config or arguments.core_transformer_config_from_args(args)
    engine = args.transformer_impl == "transformer_engine"
    each_layer = specs.get_gpt_decoder_layer_specs(config, engine, args.normalization)
    layers = each_layer[0]
    if args.num_experts:
        layers = specs.get_gpt_decoder_block_spec(
            config, engine, args.normalization, vp_stage=vp_stage
        )
    mtp = None
    if args.mtp_num_layers:
        mtp = specs.get_gpt_mtp_block_spec(config, each_layer[-1], engine, vp_stage=vp_stage)
    return GPTModel(
        config,
        layers,
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        mtp_block_spec=mtp,
        vp_stage=vp_stage,
        **groups,
    )


def _step(args, model, optimizer, scheduler):
    for chunk in model:
        chunk.zero_grad_buffer()
        for parameter in chunk.parameters():
            parameter.main_grad.fill_(1e-3)
    optimizer.step()
    for chunk in model if args.overlap_param_gather else ():
        chunk.start_param_sync(force_sync=True)
    scheduler.step(increment=args.global_batch_size)
