"""Fits heads: models that turn an encoder's features and a few labels into predictions.

Neither features nor labels leave a site. The server sends *queries*, each site answers with sums
over its own images, and the server fits the head from the total of those sums. Nothing here knows
of methods, federations or Lightning.

Start with these files:

- `fitting.py` is the server's entry point, and `site.py` is a site's.
- `task.py` and `tasks/` say which sums are exchanged for classes, findings, numbers, masks, defects
  and groups.
- `gate/` decides which images may be in a sum when the server is not trusted with single images.
  `private.py` has differential privacy in its place.
- `site_report.py` tells each site what it gained by joining.

These terms recur:

- A *group* is the images of one patient, slide or scene. An image without one is a group by itself.
  The weights of a group's images add up to 1.
- *Mass* is a sum of weights, so it is about the number of groups.
- A *left-out* output or loss of an image is that of the head fitted without the image's group.
  *Held-out* images are those of the validation and test splits.
- A *finding* is a yes-or-no label, of which an image can have several. A *number* is a regression
  target.
- A *tally* is a set of counts, such as a confusion matrix, that sites can add up and from which
  scores are computed.
- A *chunk* is the part of a site's images that it sums over at one time (see `examples.py`).
- In shapes, N counts images, D features and C outputs.
"""
