task: vpreid_qgm_site_gray
class: !function vpreid_tasks.harness.task.VPReIDTask
vpreid:
  version: 1
  scheme: qgm
  benchmark: site
  prompt: @ROOT@/tasks/vpreid_qgm_site.j2
  crops: @ROOT@/tasks/site.crops.json
  variant: gray
