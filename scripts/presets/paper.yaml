# ContourVLA as published, from LocateAnything-3B, whose weights are for non-commercial use only.
#
# Each value says where it comes from:
#   [paper]    the paper states it
#   [release]  the authors' code does it; a [paper] value wins where the two differ
#   [ours]     neither says, or we differ on purpose
stage1:  # LocateAnything-3B has in effect had this stage. These settings adapt it to further boxes.
  out: runs/paper-stage1
  model: nvidia/LocateAnything-3B
  data: ???
  steps: 2000  # [ours]
  expressions_per_step: 48  # [ours]
  learner:
    vlim_rate: 2e-5  # [ours]
    warmup_steps: 100  # [ours]
stage2:
  out: runs/paper-stage2
  model: nvidia/LocateAnything-3B
  data: ???
  steps: 6000  # [release]
  expressions_per_step: 48  # [release]
  expressions_per_image: 1  # [release]; at 4, expressions share a photo's pass
  architecture:
    max_patches: 2560  # [release]
    lora_rank: 32  # [release]
    lora_alpha: 64  # [release]
    contour:
      cycles: 2  # [release]
      chunk: 4  # [release]
      step_bound: 0.05  # [paper]; the release has 0.2
  sft:
    vlim_steps: 750  # [release]
    dropout: 0.1  # [release]
    jitter_steps: 3000  # [release]
    region_grid: 128  # [release]
    rings: bridged  # [ours]; the release has largest
  learner:
    vlim_rate: 2e-6  # [release]
    head_rate: 1e-4  # [release]
    warmup_steps: 300  # [release]
    final_rate_share: 0.05  # [release]
    weight_decay: 0.05  # [release]
    max_grad_norm: 1  # [release]
ssvg:  # The SSVG paper fine-tunes all of BEiT-3. Here its head is on the VLIM, which is tuned by LoRA.
  out: runs/paper-ssvg
  model: nvidia/LocateAnything-3B
  data: ???
  steps: 113000  # [paper]: 30 epochs, if the data is RefCOCO
  expressions_per_step: 32  # [paper]
  sft:
    vlim_steps: 113000  # [ours]
    dropout: 0.1  # [paper]
  learner:
    vlim_rate: 1.5e-5  # [paper]
    head_rate: 1.5e-5  # [paper]
    final_rate_share: 0.1  # [ours]; the paper drops to a tenth at once, after 20 epochs

train:
  out: runs/paper-train
  model: nvidia/LocateAnything-3B  # Give stage II's result: this has no contour head.
  data: ???
  steps: 1500  # [release]
  groups_per_step: 16  # [release]
  expressions_per_image: 1  # [release]; at 4, expressions share a photo's pass
  no_target_share: 0.25  # [release]
  rollout:
    engine: auto  # [ours]: vLLM wherever rollouts have a GPU of their own
    rollouts_per_group: 8  # [release]
    temperature: 0.7  # [release]
    action_noise: 0.05  # [release]
  scoring:
    epsilon: 0.05  # [paper]; the release has 0.1
    dustbin: 0.25  # [release]
  grpo:
    estimator: shared  # [paper]; the release has paired
    reference: no_lora  # [paper]; the release has initial
    clip: 0.2  # [release]
    kl: 0.02  # [release]
  learner:
    vlim_rate: 2e-6  # [release]
    head_rate: 1e-5  # [release]
    warmup_steps: 50  # [release]
    max_grad_norm: 1  # [release]
