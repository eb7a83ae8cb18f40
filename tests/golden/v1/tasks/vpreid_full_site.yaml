task: vpreid_full_site
class: !function vpreid_tasks.harness.task.VPReIDTask
vpreid:
  version: 1
  scheme: full
  benchmark: site
  prompt: @ROOT@/tasks/vpreid_full_site.j2
  crops: @ROOT@/tasks/site.crops.json
