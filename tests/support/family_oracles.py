"""Oracles for any family. They have no KV cache: each step recomputes the whole sequence."""

import torch
from mistral_common.protocol.instruct.chunk import ImageChunk, TextChunk
from mistral_common.protocol.instruct.messages import UserMessage
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from torch.nn.functional import pad
from transformers.video_utils import VideoMetadata
from vllm import SamplingParams

from .oracle import Oracle


class WholeSequenceOracle(Oracle):
    def __init__(self, model, processor):
        self.model, self.processor = model, processor

    def make_inputs(self, text, media):
        return self.processor(text=text, **_to_processor_kwargs(media), return_tensors="pt")

    @torch.no_grad()
    def iter_logits(self, text, media):
        inputs = self.make_inputs(text, media)
        while True:
            token = yield self.model(**inputs, use_cache=False).logits[0, -1].double()
            next_values = {"input_ids": token, "attention_mask": 1}
            for name, value in (
                next_values | {"token_type_ids": 0, "mm_token_type_ids": 0}
            ).items():
                if name in inputs:
                    inputs[name] = pad(inputs[name], (0, 1), value=value)


class MistralChatOracle(WholeSequenceOracle):
    """Its processor is mistral_common's tokenizer, which expands each image's tokens anew."""

    def make_inputs(self, text, media):
        chunks = [*(ImageChunk(image=image) for image in media["image"]), TextChunk(text=text)]
        request = ChatCompletionRequest(messages=[UserMessage(content=chunks)])
        encoded = self.processor.encode_chat_completion(request)
        images = [torch.tensor(image, dtype=torch.float32) for image in encoded.images]
        image_sizes = torch.tensor([image.shape[1:] for image in images])
        height, width = image_sizes.amax(0).tolist()
        padded = [pad(i, (0, width - i.shape[2], 0, height - i.shape[1])) for i in images]
        return {
            "input_ids": torch.tensor([encoded.tokens]),
            "pixel_values": torch.stack(padded),
            "image_sizes": image_sizes,
        }


class PlainVllmOracle(Oracle):
    """For a family that transformers lacks. Its engine has no AGLA and no prefix cache."""

    def __init__(self, llm):
        self.llm = llm

    def iter_logits(self, text, media):
        token_ids = self.llm.get_tokenizer().encode(text)
        params = SamplingParams(max_tokens=1, logprobs=-1)
        while True:
            request = {"prompt_token_ids": list(token_ids), "multi_modal_data": media}
            (step,) = self.llm.generate(request, params, use_tqdm=False)[0].outputs[0].logprobs
            token_ids.append((yield torch.tensor([step[i].logprob for i in sorted(step)]).double()))


def _to_processor_kwargs(media):
    inputs = {"images": media.get("image"), "audio": media.get("audio")}
    if videos := media.get("video"):
        metadata_fields = (
            {k: v for k, v in metadata.items() if k != "do_sample_frames"} for _, metadata in videos
        )
        inputs["videos"] = [frames for frames, _ in videos]
        inputs["video_metadata"] = [VideoMetadata(**metadata) for metadata in metadata_fields]
        inputs["do_sample_frames"] = False
    return {name: value for name, value in inputs.items() if value is not None}
