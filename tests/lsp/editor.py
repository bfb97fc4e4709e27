"""A user at an editor, on top of pytest-lsp's client and a real `moeconf lsp`."""

import asyncio
import re

from lsprotocol import types

PATIENCE = 30

SCRIPT = """\
#!/bin/bash
# moeconf: --megatron 0.20
TP=2
export CUDA_DEVICE_MAX_CONNECTIONS=1
torchrun --nnodes 1 --nproc_per_node 8 pretrain_gpt.py \\
    --num-layers 8 --hidden-size 1024 --num-attention-heads 16 \\
    --seq-length 2048 --max-position-embeddings 2048 \\
    --micro-batch-size 1 --global-batch-size 64 --bf16 \\
    --tokenizer-type NullTokenizer --vocab-size 32000 --mock-data \\
    --lr 1e-4 --train-iters 10 --eval-iters 0 --eval-interval 10 \\
    --num-experts 8 --moe-ffn-hidden-size 512 --disable-bias-linear \\
    --tensor-model-parallel-size $TP --sequence-parallel \\
    --moe-token-dispatcher-type alltoall
"""
FLAT = "# moeconf: --gpus 8\nnum_layers: 8\nhidden_size: 1024\nnum_attention_heads: 16\n"


def offset_of(text, position):
    """As the protocol defines it: three kinds of line end, and columns in UTF-16."""
    start = [0, *(end.end() for end in re.finditer(r"\r\n?|\n", text))][position.line]
    return start + len(
        text[start:].encode("utf-16-le")[: 2 * position.character].decode("utf-16-le")
    )


def position_of(text, offset):
    lines = re.split(r"\r\n?|\n", text[:offset])
    return types.Position(len(lines) - 1, len(lines[-1].encode("utf-16-le")) // 2)


class Editor:
    def __init__(self, client, folder):
        self.client, self.folder, self.texts, self._versions = client, folder, {}, {}

    def uri(self, name):
        return (self.folder / name).as_uri()

    def _id(self, name):
        return types.TextDocumentIdentifier(self.uri(name))

    def type(self, name, text):
        """Open the file with this text or change it to that, without saving or waiting."""
        version = self._versions[name] = self._versions.get(name, 0) + 1
        self.client.diagnostics.pop(self.uri(name), None)
        if name in self.texts:
            document = types.VersionedTextDocumentIdentifier(version, self.uri(name))
            change = types.TextDocumentContentChangeWholeDocument(text)
            self.client.text_document_did_change(
                types.DidChangeTextDocumentParams(document, [change])
            )
        else:
            item = types.TextDocumentItem(self.uri(name), "", version, text)
            self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))
        self.texts[name] = text

    async def check(self, name, text):
        """The findings of this text. A request for fixes ends the wait for more keystrokes."""
        self.type(name, text)
        await self.actions(name, types.Range(types.Position(0, 0), types.Position(0, 0)))
        return await self.shown(name)

    async def shown(self, name, count=None):
        """Wait for the file's findings, or until there are so many."""
        async with asyncio.timeout(PATIENCE):
            while True:
                found = self.client.diagnostics.get(self.uri(name))
                if found is not None and count in (None, len(found)):
                    return list(found)
                await asyncio.sleep(0.01)

    def close(self, name):
        del self.texts[name]
        self.client.text_document_did_close(types.DidCloseTextDocumentParams(self._id(name)))

    def underlined(self, name, diagnostic):
        text = self.texts.get(name) or (self.folder / name).read_text()
        return text[offset_of(text, diagnostic.range.start) : offset_of(text, diagnostic.range.end)]

    async def actions(self, name, span, only=None):
        context = types.CodeActionContext([], only)
        params = types.CodeActionParams(self._id(name), span, context)
        return await self.client.text_document_code_action_async(params)

    def edited_by(self, action, name):
        [change] = action.edit.document_changes
        assert change.text_document.uri == self.uri(name)
        assert change.text_document.version == self._versions[name]
        text = self.texts[name]
        for edit in reversed(change.edits):
            start, end = offset_of(text, edit.range.start), offset_of(text, edit.range.end)
            text = text[:start] + edit.new_text + text[end:]
        return text

    def _at_cursor(self, name, text):
        plain = text.replace("|", "")
        if plain != self.texts.get(name):
            self.type(name, plain)
        return self._id(name), position_of(plain, text.index("|"))

    async def hover(self, name, text):
        """At the `|` in the text."""
        params = types.HoverParams(*self._at_cursor(name, text))
        found = await self.client.text_document_hover_async(params)
        return found and found.contents.value

    async def completions(self, name, text):
        """Each label, with the text that it would replace."""
        params = types.CompletionParams(*self._at_cursor(name, text))
        found = await self.client.text_document_completion_async(params)
        return {item.label: self.underlined(name, item.text_edit) for item in found.items}
