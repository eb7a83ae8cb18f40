task: vpreid_mcq_site_circular
class: !function vpreid_tasks.harness.task.VPReIDTask
vpreid:
  version: 1
  scheme: mcq
  benchmark: site
  prompt: @ROOT@/tasks/vpreid_mcq_site.j2
  crops: @ROOT@/tasks/site.crops.json
  variant: circular
