//! What `mpirun` and `srun` tell a process in its environment.

use super::share::Share;

/// Makes a process train by itself, whatever started it.
pub(super) const ALONE: &str = "CKPT_TRAIN_ALONE";

/// The variables that give the count and the rank: Open MPI's, MPICH's, and those of a Slurm step. An `mpirun` inside
/// a Slurm job inherits the last, so they come last.
const VARIABLES: [[&str; 2]; 3] = [
    ["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"],
    ["PMI_SIZE", "PMI_RANK"],
    ["SLURM_STEP_NUM_TASKS", "SLURM_PROCID"],
];

/// `None` unless this process is one of several.
pub(super) fn from_variables(read: &dyn Fn(&str) -> Option<String>) -> Option<Share> {
    if read(ALONE).is_some_and(|value| !matches!(&*value, "" | "0")) {
        return None;
    }
    let number = |name: &str| read(name)?.parse().ok();
    let share =
        |[count, rank]: [&str; 2]| Some(Share { count: number(count)?, rank: number(rank).unwrap_or(0) });
    VARIABLES.into_iter().find_map(share).filter(|share| share.count > 1)
}
