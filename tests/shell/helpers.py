from moeconf.environment import Environment
from moeconf.formats.document import Document
from moeconf.formats.reading import File
from moeconf.formats.shell import commands
from moeconf.formats.source import Source

MODEL = (
    "--num-layers 8 --hidden-size 1024 --num-attention-heads 16 --seq-length 128 "
    "--max-position-embeddings 128 --micro-batch-size 1 --swiglu --disable-bias-linear --bf16"
)


def started(text, *arguments, path="job.sh", **variables):
    source = Source(str(path), text)
    env, sources = Environment(variables=variables), {source.path: source}
    return commands(
        source, File(Document(source), source.path, env, {}, None, sources, arguments, {})
    )


def words(text, *arguments, **options):
    """The words of the last command, where an unknown one is the tuple of its causes."""
    return [word.unknown or word.text for word in started(text, *arguments, **options)[-1].words]
