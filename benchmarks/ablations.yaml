# Each study has a command, and variants that add settings to it. The first variant is the default.
# GROUNDED is the shipped model without its contour head.
ssvg:
  title: The SSVG head
  command: sft tiny head=ssvg
  metrics: [box_prec50, giou]
  variants:
    full: ""
    no SSFR: architecture.ssvg.refine=false
    no VSCV: architecture.ssvg.verify=false

eass:
  title: EASS
  command: &contours sft tiny model=GROUNDED steps=500 sft.vlim_steps=0 sft.jitter_steps=250 learner.warmup_steps=25
  metrics: [giou, boundary_iou]
  variants:
    full: ""
    no normal sampling: architecture.contour.profile_samples=1
    no routing: architecture.contour.routing=false
    frozen observations: architecture.contour.observe_again=false

rings:
  title: Steps and rings
  command: *contours
  metrics: [giou, boundary_iou]
  variants:
    bound 0.2, bridged: ""
    bound 0.05: architecture.contour.step_bound=0.05
    largest part: sft.rings=largest
