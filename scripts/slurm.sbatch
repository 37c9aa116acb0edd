#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@900
#SBATCH --requeue

# SIGTERM comes 15 minutes before the limit; allow more than one step and one save. Submit this again to go on.
# The run folder must be on a file system that all nodes share.
srun rlreason fit --config bnpo_math_7b \
    --trainer.num_nodes "$SLURM_NNODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" \
    --trainer.default_root_dir runs/bnpo_math_7b --ckpt_path last
