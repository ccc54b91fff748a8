"""Knowledge distillation from a large pretrained teacher, for `qat train --teacher` and `qat pretrain`."""
