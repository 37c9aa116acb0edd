# Overlay: for AQuA's rows, some of which label their options twice, as in "A)A)21".
data:
  map: rlreason.data.maps:aqua
