# Each study has a command, and variants that add settings to it. The first variant is the default.
ssvg:
  title: The SSVG head
  command: sft tiny head=ssvg
  metric: box_prec50
  variants:
    full: ""
    no SSFR: architecture.ssvg.refine=false
    no VSCV: architecture.ssvg.verify=false
