from moeconf.syntax.loader import Loader
from moeconf.syntax.shell.script import follow
from moeconf.trainers import executables

MODEL = (
    "--num-layers 8 --hidden-size 1024 --num-attention-heads 16 --seq-length 128 "
    "--max-position-embeddings 128 --micro-batch-size 1 --swiglu --disable-bias-linear --bf16"
)


def started(text, *arguments, path="job.sh", **variables):
    loader = Loader({str(path): text})
    script = follow(loader.read(str(path)), loader, variables, arguments, executables())
    return [each.command for each in script.started]


def words(text, *arguments, **options):
    """The words of the last command, where an unknown one is None."""
    command = started(text, *arguments, **options)[-1]
    return [None if word.unknown else word.text for word in command.words]
