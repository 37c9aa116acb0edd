#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --open-mode=append
#SBATCH --requeue

# SIGUSR1 comes 5 minutes before the limit; allow more than one update and one save. The job then requeues itself.
# The run folder must be on a file system that all nodes share.
srun --kill-on-bad-exit rlreason fit --config bnpo_math_7b \
    --trainer.num_nodes "$SLURM_NNODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" \
    --trainer.default_root_dir runs/bnpo_math_7b --ckpt_path last
