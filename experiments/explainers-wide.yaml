# Searches the fill too, and more segment counts. Trials share calls only where both are equal.
#   fakedet tune --space experiments/explainers-wide.yaml --trials 100
lime_samples: [32, 64, 96, 128, 192, 256, 448]
lime_segments: [8, 12, 20, 30, 60]
occlusion_window: [30x30, 60x30, 30x60, 60x60, 90x60, 60x90, 90x90, 120x120, 150x150]
occlusion_stride: [30x30, 60x30, 30x60, 60x60, 90x90]
fill: [mean, blur, inpaint]
