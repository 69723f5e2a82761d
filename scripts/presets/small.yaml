# DINOv2-small and SmolLM2-135M-Instruct, both under Apache-2.0: pretrained weights that train on a CPU.
# The lengths suit a few thousand expressions. With more, raise steps.
stage1:
  out: runs/small-stage1
  model: &assembled facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056+HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac
  steps: 300
  expressions_per_step: 16
  eval_expressions: 200
  architecture: &sizes
    max_patches: 256
    lora_rank: 16
    lora_alpha: 32
    contour:
      vertex_spacing: 12
      min_vertices: 48
      max_vertices: 64
      max_canvas: 256
      stem: [16]
      channels: 48
      tower_patches: true
      prior_steps: 60
      roi_side: 5
      layers: 3
      width: 96
      heads: 4
      feed_forward: 256
      router_width: 32
  learner:
    vlim_rate: 5e-4
    warmup_steps: 20
stage2:
  out: runs/small-stage2
  model: *assembled
  steps: 360
  expressions_per_step: 16
  expressions_per_image: 2
  eval_expressions: 200
  architecture: *sizes
  sft:
    vlim_steps: 0
    dropout: 0
    jitter_steps: 500
    region_grid: 32
  learner:
    muon: true
    head_rate: 3e-3
    warmup_steps: 20
ssvg:
  out: runs/small-ssvg
  model: *assembled
  steps: 300
  expressions_per_step: 24
  eval_expressions: 200
  architecture:
    max_patches: 256
    lora_rank: 16
    lora_alpha: 32
    ssvg:
      width: 128
      heads: 4
      layers: 3
  sft:
    vlim_steps: 60
  learner:
    muon: true
    vlim_rate: 3e-4
    head_rate: 1e-3
    warmup_steps: 20

train:
  out: runs/small-train
  model: *assembled  # Give stage II's result: this has no contour head.
  steps: 100
  groups_per_step: 8
  eval_every: 50
  eval_expressions: 200
  rollout:
    action_noise: 0.02  # This model's steps are four times the paper's, and the noise grows with them.
    vllm_cache_gb: 0.5
  learner:
    vlim_rate: 1e-5
    head_rate: 1e-4
    warmup_steps: 10
