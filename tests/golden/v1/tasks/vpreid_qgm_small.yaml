task: vpreid_qgm_small
class: !function vpreid_tasks.harness.task.VPReIDTask
vpreid:
  version: 1
  scheme: qgm
  benchmark: small
  prompt: @ROOT@/tasks/vpreid_qgm_small.j2
  crops: @ROOT@/tasks/small.crops.json
