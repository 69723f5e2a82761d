# Each study has a command, and variants that add settings to it or give an sft command of their own.
# GROUNDED is the shipped model without its contour head.
# `scenes` is their seed. The studies that choose defaults keep off the demo's, which is 0.
eass:
  title: EASS
  scenes: 2
  command: &contours >
    sft tiny model=GROUNDED steps=240 sft.vlim_steps=0 sft.jitter_steps=120
    learner.muon=true learner.head_rate=4e-3 learner.warmup_steps=20 architecture.contour.prior_steps=40
  metrics: &metrics [giou, boundary_iou]
  variants:
    full: ""
    no normal sampling: architecture.contour.profile_samples=1
    no routing: architecture.contour.routing=false
    frozen observations: architecture.contour.observe_again=false

rings:
  title: Steps and rings
  scenes: 2
  command: *contours
  metrics: *metrics
  variants:
    bound 0.2, bridged: ""
    bound 0.05: architecture.contour.step_bound=0.05
    largest part: sft.rings=largest

credit:
  title: Credit
  scenes: 2
  command: &rl train tiny steps=150
  metrics: [giou, boundary_iou, instance_f1]
  variants:
    DECT: ""
    DECT, the paper's estimator: grpo.estimator=shared learner.head_rate=5e-5
    shared advantage only: grpo.estimator=shared learner.head_rate=5e-5 grpo.advantage=grpo
    hard assignment: reward=hungarian
    no dustbin: reward=dect_no_dustbin
    grounding only: learner.head_rate=0
    more stage II, for as long: >
      sft tiny steps=200 sft.jitter_steps=1 learner.vlim_rate=2e-5 learner.head_rate=5e-4
      learner.warmup_steps=10 learner.final_rate_share=0.02

estimators:
  title: Estimators, with grounding held fixed
  scenes: 2
  command: train tiny steps=150 learner.vlim_rate=0 expressions_per_image=2
  metrics: *metrics
  variants:
    vertex: ""
    paired: grpo.estimator=paired
    paired, a tenth of the rate: grpo.estimator=paired learner.head_rate=5e-5
    shared: grpo.estimator=shared
    shared, a tenth of the rate: grpo.estimator=shared learner.head_rate=5e-5
    shared, noise 0.05: grpo.estimator=shared rollout.action_noise=0.05

photos:
  title: Expressions a photo
  scenes: 2
  command: *rl
  metrics: *metrics
  variants:
    one: expressions_per_image=1
    two: expressions_per_image=2
    four: ""

ssvg:
  title: The SSVG head
  scenes: 0
  command: sft tiny head=ssvg
  metrics: [box_prec50, giou]
  variants:
    full: ""
    no SSFR: architecture.ssvg.refine=false
    no VSCV: architecture.ssvg.verify=false
