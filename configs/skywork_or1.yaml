# Overlay: for Skywork-OR1's maths rows, whose ground truth is a list of one answer, saved as JSON text.
data:
  map: rlreason.data.maps:skywork_or1
