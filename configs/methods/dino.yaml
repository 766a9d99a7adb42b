method: DINO
