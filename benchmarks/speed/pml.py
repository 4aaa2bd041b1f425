"""pytorch-metric-learning as its examples use it: a trunk, an embedder, MPerClassSampler and a DataLoader."""

import itertools
import time

import numpy as np
import torch
from PIL import Image
from pytorch_metric_learning import losses, samplers
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

DIM = 128
_AS_TENSOR = [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]


class Files(Dataset):
    def __init__(self, samples, steps):
        self.paths, self.transform = [sample.path for sample in samples], transforms.Compose([*steps, *_AS_TENSOR])
        self.labels = np.unique([sample.label for sample in samples], return_inverse=True)[1]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), self.labels[index]


class ClassToken(nn.Module):
    def __init__(self, name):
        from transformers import AutoModel

        super().__init__()
        self.model = AutoModel.from_pretrained(name)
        self.num_features = self.model.config.hidden_size

    def forward(self, pixels):
        return self.model(pixels).pooler_output


class PmlTraining:
    """`tuned` switches on channels-last and, where the hardware has it, bfloat16."""

    def __init__(self, trunk, samples, size, batch, per_class, runtime, tuned=False, workers=2):
        torch.manual_seed(0)
        np.random.seed(0)
        self.size, self.runtime = size, runtime if tuned else runtime.exact()
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        embedder = nn.Linear(trunk.num_features, DIM)
        self.model = nn.Sequential(trunk, embedder).to(runtime.device, memory_format=self.layout)
        groups = [{"params": trunk.parameters(), "lr": 1e-5}, {"params": embedder.parameters(), "lr": 1e-4}]
        self.optimiser, self.loss = torch.optim.Adam(groups, weight_decay=1e-4), losses.SupConLoss(temperature=0.1)
        crop = transforms.RandomResizedCrop(size, scale=(0.5, 1))
        files = Files(samples, [crop, transforms.RandomHorizontalFlip(), transforms.RandomVerticalFlip()])
        sampler = samplers.MPerClassSampler(files.labels, per_class)
        loader = DataLoader(files, batch, sampler=sampler, num_workers=workers, multiprocessing_context="fork")
        self.batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def step(self):
        pixels, labels = next(self.batches)
        self.model.train()
        with self.runtime.autocast():
            vectors = self.model(pixels.to(self.runtime.device, memory_format=self.layout))
        loss = self.loss(vectors.float(), labels.to(self.runtime.device))
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return loss

    def train_for(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.step().item()

    @torch.no_grad()
    def embed(self, samples):
        self.model.eval()
        loader = DataLoader(Files(samples, [transforms.Resize(self.size)]), 32)
        return torch.cat([self.model(pixels.to(self.runtime.device)).cpu() for pixels, _ in loader]).numpy()
