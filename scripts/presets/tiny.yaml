# The demo's model: under a million parameters, for two CPU cores.
stage1:
  out: runs/tiny-stage1
  model: tiny-untrained
  steps: 8000
  expressions_per_step: 64
  expressions_per_image: 8
  checkpoint_every: 1000
  eval_every: 500
  sft:
    tune: all
  learner:
    tokens_per_micro_batch: 8192
    muon: true
    vlim_rate: 1.5e-3
    warmup_steps: 50
    final_rate_share: 0.02
stage2:
  out: runs/tiny-stage2
  model: tiny
  steps: 2000
  expressions_per_step: 48
  expressions_per_image: 4
  checkpoint_every: 500
  eval_every: 500
  sft:
    vlim_steps: 250
    dropout: 0
    jitter_steps: 1000
    region_grid: 24
  learner:
    tokens_per_micro_batch: 8192
    vlim_rate: 5e-5
    head_rate: 2e-3
    warmup_steps: 100
ssvg:
  out: runs/tiny-ssvg
  model: tiny
  steps: 2000
  expressions_per_step: 64
  expressions_per_image: 8
  checkpoint_every: 500
  eval_every: 500
  architecture:
    ssvg:
      width: 64
      heads: 2
      layers: 2
      stem: [16, 32, 64]
  sft:
    vlim_steps: 0
    dropout: 0
  learner:
    tokens_per_micro_batch: 8192
    muon: true
    head_rate: 4e-3
    warmup_steps: 20
    final_rate_share: 0.02

train:
  out: runs/tiny-train
  model: tiny
  steps: 1500
  eval_every: 500
  rollout:
    temperature: 0.5
    action_noise: 0.02  # This model's steps are four times the paper's, and the noise grows with them.
    vllm_cache_gb: 0.25
  learner:
    tokens_per_micro_batch: 8192
    vlim_rate: 2e-5
    head_rate: 5e-4
    warmup_steps: 10
    final_rate_share: 0.02
