"""What `validate` says about the ways in which people pass settings, with EP as the example."""

import pytest

from moeconf.checking import check
from tests.readers.helpers import QWEN3_MOE, codes
from tests.shell.helpers import MODEL, started

EP = "expert_model_parallel_size"
FLAGS = f"{MODEL} --num-experts 8 --moe-ffn-hidden-size 512"
START = f"torchrun --nproc_per_node 8 pretrain_gpt.py {FLAGS}"
RUN = f"{START} --expert-model-parallel-size"
FILES = {
    "job.env": "EP=4\n",
    "old.env": "EP=2\n",
    "inner.sh": f"#!/bin/bash\n{RUN} ${{EP:-2}}\n",
    "listed.sh": f"#!/bin/bash\n#SBATCH --export=ALL,EP=4\n{RUN} ${{EP:-2}}\n",
    "step.sh": "#!/bin/bash\nexport EP=4\nsrun bash inner.sh\n",
    "template.sh": f"#!/bin/bash\n{RUN} @EP@\n",
}
VERL = (
    "python3 -m verl.trainer.main_ppo --config-name=ppo_megatron_trainer "
    "actor_rollout_ref.actor.use_dynamic_bsz=True trainer.n_gpus_per_node=8 "
    "actor_rollout_ref.actor.megatron.expert_model_parallel_size=8"
)


@pytest.fixture
def checked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("EP", raising=False)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def run(text, **options):
        (tmp_path / "job.sh").write_text(f"#!/bin/bash\n{text}\n".replace("% ", f"{RUN} "))
        return check("job.sh", **options)

    return run


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("sbatch --export=ALL,EP=4 inner.sh", 4),
        ("sbatch listed.sh", 4),
        ("export EP=4; sbatch inner.sh", 4),
        ("export EP=4; sbatch --export=NONE inner.sh", 2),
        ("export EP=4; sbatch --export=EP,PATH inner.sh", 4),
        ("export EP=4; sbatch --export=OTHER=1 inner.sh", 2),
        ("sbatch --export=NONE step.sh", 2),
        ("sbatch --export=EP=4 --wrap 'bash inner.sh'", 4),
        ("srun --export=ALL,EP=4 bash inner.sh", 4),
        ("docker run --rm --gpus all -e EP=4 img bash inner.sh", 4),
        ("docker run -itd --env=EP=4 -e A=1 $IMAGE bash inner.sh", 4),
        ("export EP=4; docker run -e EP img bash inner.sh", 4),
        ("export EP=4; docker run --rm --gpus all img bash inner.sh", 2),
        ("docker run --env-file job.env img bash inner.sh", 4),
        ("docker run -v $PWD:/code -w /code img bash inner.sh", 2),
        ("srun --container-mounts=$PWD:/code,/a:/b bash /code/inner.sh", 2),
        ("docker run --entrypoint bash img inner.sh", 2),
        ("export EP=4; apptainer exec --nv a.sif bash inner.sh", 4),
        ("export EP=4; apptainer exec --cleanenv a.sif bash inner.sh", 2),
        ("APPTAINERENV_EP=4 apptainer exec -e a.sif bash inner.sh", 4),
        ("mpirun -np 1 -x EP=4 -x PATH bash inner.sh", 4),
        ("mpiexec -n 1 -genv EP 4 bash inner.sh", 4),
        ("export EP=4; env -u EP bash inner.sh", 2),
        ("env $(cat job.env | xargs) bash inner.sh", 4),
        ("export EP=4; sudo bash inner.sh", 2),
        ("export EP=4; sudo -E bash inner.sh", 4),
        ('export EP=4; ssh -p 22 node "cd $PWD && bash inner.sh"', 2),
        ('for n in a b; do ssh $n "NODE_RANK=$n EP=4 bash inner.sh" & done', 4),
        ("pdsh -w a,b 'EP=4 bash inner.sh'", 4),
        ("ssh node <<END\nexport EP=4\nbash inner.sh\nEND", 4),
        ("tmux new -d -s train 'EP=4 bash inner.sh'", 4),
        ("echo 4 | xargs -I{} % {}", 4),
        ("EP=2; export $(grep -v '^#' job.env | xargs); % $EP", 4),
        ("EP=2; [ -f job.env ] && source job.env; % $EP", 4),
        ('EP=2; [ -f "$(dirname $0)/env.sh" ] && source "$(dirname $0)/env.sh"; % $EP', 2),
        ("echo EP=4 > old.env; source old.env; % $EP", 4),
        ("cat > made.sh <<END\n#!/bin/bash\n% 4\nEND\nchmod +x made.sh; sbatch made.sh", 4),
        ("S=$(mktemp); cat > $S <<END\n% 4\nEND\nchmod +x $S; srun $S", 4),
        ("(while true; do n=$((${n:-0} + 1)); sleep 5; done) & % 4", 4),
        ("EP=4; PY=$(which python); f() { EP=3; }; $PY -V; % $EP", 4),
        ("sed s/@EP@/4/ template.sh > made.sh; bash made.sh", 4),
        ("read -r -d '' RUN <<'END' || true\n% $EP\nEND\nEP=4 srun bash -c \"$RUN\"", 4),
        ('RUN=(% 4); srun bash -c "$(printf \'%q \' "${RUN[@]}")"', 4),
        ("EP=2; conda activate x && EP=4 && % $EP", 4),
        ("EP=4; source /opt/conda/etc/profile.d/conda.sh; source ~/none/.bashrc; % $EP", 4),
        ('EP=4; eval "$(conda shell.bash hook)"; % $EP', 4),
        ("EP=4; trap 'kill $(jobs -p); exit 1' INT TERM; ray start; % $EP", 4),
        ("sbatch --dependency=singleton $0; export A=1$A; % 4", 4),
        ('if [ -z "$SLURM_JOB_ID" ]; then sbatch --export=ALL,EP=4 $0; exit; fi; % $EP', 4),
        ('if false; then OFF="--fp16"; fi; % 4 $OFF', 4),
        # What the user is to fill in before the script runs.
        ('IMAGE=""; if [ -z "$IMAGE" ]; then exit 1; fi; % 4', 4),
        ('D=/path/to/data; [ "$D" = /path/to/data ] && exit 1; % 4', 4),
        ('need() { [ -n "${!1:-}" ] || exit 1; }; A=; B=; C=${C:-4}; need A; need B; % $C', 4),
        ('need() { [ -n "$1" ] || exit 1; }; A=; need "$A"; % 4', 4),
        ('[ -z "$A" ] && BAD=1; [ -z "$B" ] && BAD=1; [ -n "$BAD" ] && exit 1; % 4', 4),
        ('main() { [ -n "$A" ] || return 1; % 4; }; main', 4),
        ("[ $# -eq 0 ] && exit 0; % 4", 4),
        ("[ -f env.sh ] || exit 1; % 4", 4),
        ('[ "${DEBUG:-0}" = 1 ] && EP=2 || EP=4; % $EP; ray status && exit 0; exit 1', 4),
    ],
)
def test_what_is_followed(checked, text, size):
    report = checked(text).report
    assert (report.errors, report.complete, report.values.get(EP)) == ([], True, size)


@pytest.mark.parametrize(
    "text",
    [
        "EP=3; source /cluster/profiles/big.sh; % $EP",
        "EP=3; [ -f /cluster/env.sh ] && source /cluster/env.sh; % $EP",
        'EP=3; eval "$(python sizes.py)"; % $EP',
        'eval "$(python sizes.py)"; % ${EP:-3}',
        "export $(python sizes.py); % ${EP:-3}",
        "EP=3; python sizes.py --out old.env; source old.env; % $EP",
        "export EP=3; sbatch --export=ALL,EP=4 inner.sh",
        "env $(python sizes.py) bash inner.sh",
        "docker run --env-file /cluster/job.env img bash inner.sh",
        "python sizes.py | xargs -I{} % {}",
        "parallel % {} ::: 3 4",
        "F=(/data/*.bin); % ${#F[@]}",
        "set -k; EP=3; % $EP",
        'main() { % $1; }; main "$@"',
        f'A=(--lr 1 --expert-model-parallel-size 3); prog && A=(--lr 2); {START} "${{A[@]}}"',
    ],
)
def test_what_is_not_followed_is_open(checked, text):
    report = checked(text).report
    assert (report.errors, report.complete, EP in report.values) == ([], False, False)


def test_absent_credentials_leave_the_other_variables_alone(checked):
    report = checked("EP=4; source secrets.sh; % $EP").report
    assert (report.complete, report.values[EP]) == (False, 4)


def test_a_launch_is_still_found_behind_a_file_that_is_elsewhere(checked):
    text = 'HERE=$(dirname $0); RUN="% 4"; source /cluster/env.sh; eval $RUN; bash $HERE/inner.sh'
    report = checked(text).report
    assert (report.errors, report.complete, report.values[EP]) == ([], False, 4)


def test_a_failing_command_ends_a_script_under_errexit(checked):
    (found,) = checked("set -e\nn=0; ((n++))\n% 4").report.errors
    assert (found.code, found.location.line) == ("FIL007", 3)


@pytest.mark.parametrize("added", ["", "ALL+=(--log-interval 1)"])
def test_flags_from_a_file_that_is_elsewhere(checked, added):
    text = f"source /cluster/params.sh\n{added}\nmpirun -np 8 python pretrain_gpt.py ${{ALL[@]}}"
    report = checked(text).report
    assert (report.errors, report.complete) == ([], False)


def test_a_file_of_parameters(checked):
    text = f"TORCH=(--nnodes 2)\nALL=()\nALL+=( {FLAGS} )\nMORE='--expert-model-parallel-size 3'"
    assert "MOE503" in codes(checked(text).report.errors)
    report = checked("SIZES=(--expert-model-parallel-size 4)").report
    assert (report.errors, report.complete, report.values[EP]) == ([], False, 4)


@pytest.mark.parametrize("last", ["--moe-aux-loss-coeff 0.01", "--data-path /data/text"])
def test_a_launch_may_add_flags_to_a_file_of_parameters_however_that_ends(checked, last):
    report = checked(f"MOE=(--num-experts 8 --tensor-model-parallel-size 2 {last})").report
    assert "the flags in the rest of the launch" in report.missing
    assert "MOE505" not in codes(report.errors)


def test_an_unknown_word_after_a_list_may_hold_flags(checked):
    text = "% 8 --tensor-model-parallel-size 2 --moe-aux-loss-coeff 0.01"
    assert "MOE505" in codes(checked(text).report.errors)
    report = checked(f"{text} $PARALLEL").report
    assert (report.errors, "the flags in $PARALLEL" in report.missing) == ([], True)


def test_a_flag_that_is_written_is_known_beside_unknown_ones(checked):
    report = checked("% 8 --context-parallel-size 1 $EXTRA").report
    assert report.values["context_parallel_size"] == 1


def test_a_model_stands_in_for_slimes_unknown_model_flags(checked):
    text = (
        'read -ra MODEL_ARGS <<< "$(python3 flags.py)"\n'
        'python3 train.py --actor-num-nodes 1 --actor-num-gpus-per-node 8 "${MODEL_ARGS[@]}" '
        "--hf-checkpoint /m --rollout-batch-size 8 --n-samples-per-prompt 8"
    )
    assert not checked(text).report.complete
    assert checked(text, model=QWEN3_MOE).report.complete


@pytest.mark.parametrize(
    "launch",
    [
        f"{VERL} actor_rollout_ref.actor.megatron.pipeline_model_parallel_size=4 trainer.nnodes=$N",
        f"torchrun --nproc_per_node 8 --nnodes $((N * 1)) pretrain_gpt.py {FLAGS} "
        "--expert-model-parallel-size 8 --pipeline-model-parallel-size 4",
    ],
)
def test_an_error_names_the_default_that_it_rests_on(checked, launch):
    (found,) = checked(f"N=${{NODE_COUNT:-1}}; LR=${{LR:-1}}\n{launch}").report.errors
    assert found.hint.endswith("$NODE_COUNT (1). Give --var NODE_COUNT=... for another value.")


def test_a_config_that_the_script_writes_replaces_the_one_on_disk(checked, tmp_path):
    (tmp_path / "sft.yaml").write_text(f"model: a/b\n{EP}: 2\n")
    written = f"cat > sft.yaml <<END\nmodel: a/b\n{EP}: 4\nEND\nmegatron sft sft.yaml"
    assert checked(written).report.values[EP] == 4
    assert EP not in checked("yq -i .a=1 sft.yaml\nmegatron sft sft.yaml").report.values


def test_sbatch_lines_count_only_before_the_first_command():
    (command,) = started("#SBATCH -N 2 --gres=gpu:8\nset -x\n#SBATCH -N 4\npython a.py")
    assert command.gpus.text == "16"
