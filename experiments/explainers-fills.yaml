# Searches the fill too, at one segment count. Trials share calls only where the fill is the same.
#   fakedet tune --space experiments/explainers-fills.yaml --trials 60
lime_samples: [32, 48, 64, 96, 128, 160, 192, 256, 320, 448]
occlusion_window: [30x30, 60x30, 60x60, 90x60, 90x90, 120x120]
occlusion_stride: [30x30, 60x30, 60x60]
fill: [mean, blur, inpaint]
