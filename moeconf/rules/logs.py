"""How a job's log ends. moeconf.checking works these out."""

from moeconf.rules.declare import reported

JOB_FAILED = reported(
    "LOG001",
    "job_failed",
    """The log ends in a failure. This shows the first real exception, and not what other ranks and
    the launcher said once it had happened. Like the other findings on a log's end, it cannot be
    ignored, and it stops only `validate`.""",
    "Nothing that moeconf knows explains this failure. Start from the traceback at this line.",
)
OUT_OF_MEMORY = reported(
    "LOG002",
    "ran_out_of_memory",
    """The job ran out of a device's memory. Where the log holds the job, the failure stands beside
    moeconf's estimate for a device of the size that the message gives.""",
    "Run `moeconf explain` on the launch script, to see what takes the memory and what frees it.",
)
KILLED_BY_THE_HOST = reported(
    "LOG003",
    "killed_by_the_host",
    """The kernel, Slurm or Ray killed a process of the job. They do that when a node runs out of
    its own memory, and the process then prints nothing.""",
    "Offload less, use fewer data-loader workers, or ask the scheduler for more memory. "
    "`moeconf explain --host-memory GIB` shows what a node has to hold.",
)
EARLIER_RUN_FAILED = reported(
    "LOG004",
    "earlier_run_failed",
    "A log that restarts may hide a failure which will come again.",
    "Check the part of the log up to the restart, to see what explains it.",
    origin="launch",
    severity="warning",
)
NO_JOB = reported(
    "LOG005",
    "log_holds_no_job",
    """A log is checked by Megatron's table of arguments, a trainer's printed config, or Hydra's
    list of overrides. Without one, nothing was checked.""",
    "Give the whole log of the rank that prints the settings, or check the launch script.",
)
