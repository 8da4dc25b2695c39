// Keeps the end of the conversation in view, unless the reader has scrolled away from it.

import { byId } from "./dom.js";

const NEAR_PX = 40;
const transcript = byId("transcript");
const sizes = new ResizeObserver(() => isFollowing && toEnd());

let isFollowing = true;
let lastTop = 0;

export const follow = (node) => sizes.observe(node);

export function toEnd() {
  isFollowing = true;
  transcript.scrollTop = transcript.scrollHeight;
}

follow(transcript);
transcript.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = transcript;
  // The text may have grown since our own scrolling, so only a move upwards is the reader's.
  isFollowing = scrollHeight - scrollTop - clientHeight < NEAR_PX || (isFollowing && scrollTop >= lastTop);
  lastTop = scrollTop;
});
