# Overlay: for ASDiv's rows, whose answers end in a unit, as in "9 (apples)".
data:
  map: rlreason.data.maps:asdiv
